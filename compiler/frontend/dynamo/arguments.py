"""The arguments of one of Dynamo's graphs: tensors, weights among them, and numbers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ..fx.storage import is_wrapper
from .layout import Layout, example_of, expression_of, storage_of

# These return their operand if its strides allow, and otherwise a copy.
_MAY_COPY = {"contiguous", "reshape", "reshape_as", "flatten", "ravel"}


class Kind(Enum):
    TENSOR = auto()
    WEIGHT = auto()
    WRAPPER = auto()
    """A weight that wraps other tensors, as a quantised one does. It is always compiled in."""
    EXTENT = auto()
    """An integer that is the size of a tensor's axis."""
    INTEGER = auto()
    FLOAT = auto()
    """A Python float, which Dynamo wraps in a tensor."""
    UNUSED = auto()

    @property
    def can_be_frozen(self) -> bool:
        return self in (Kind.WEIGHT, Kind.WRAPPER)


@dataclass(frozen=True)
class Argument:
    node: Node
    kind: Kind
    order: Sequence[int] = ()
    dynamic_axes: Sequence[int] = ()
    """The positions of the dynamic axes, after the axes are permuted by `order`."""
    axis_of: tuple[int, int] = (0, 0)
    """For an extent, the position of the tensor among the arguments, and the axis."""
    why_not_written: str = ""


def symbol_places(graph: GraphModule) -> dict[Any, int]:
    """The index of the argument that holds each symbol. Dynamo passes all that the layouts use."""
    examples = map(example_of, graph.graph.find_nodes(op="placeholder"))
    return {expression_of(x): n for n, x in enumerate(examples) if isinstance(x, torch.SymInt)}


def arguments_of(graph: GraphModule, hints: Mapping[Any, int]) -> Iterator[Argument]:
    nodes = graph.graph.find_nodes(op="placeholder")
    layouts = {n: Layout.of(x) for n, x in enumerate(nodes) if x.users and storage_of(x)}
    extents = {x: (n, axis) for n, layout in layouts.items() for axis, x in enumerate(layout.shape)}
    for n, node in enumerate(nodes):
        example = example_of(node)
        if not node.users:
            yield Argument(node, Kind.UNUSED)
        elif getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False) and _is_read(node):
            yield Argument(node, Kind.FLOAT)
        elif is_wrapper(example) and _is_the_models(node):
            yield Argument(node, Kind.WRAPPER)
        elif n in layouts:
            yield _tensor(node, layouts[n], hints)
        elif isinstance(example, torch.SymInt) and expression_of(example) in extents:
            yield Argument(node, Kind.EXTENT, axis_of=extents[expression_of(example)])
        else:
            yield Argument(node, Kind.INTEGER if isinstance(example, torch.SymInt) else Kind.TENSOR)


def _is_the_models(node: Node) -> bool:
    return bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def _is_read(node: Node) -> bool:
    return all(user.target == "item" for user in node.users)


def _tensor(node: Node, layout: Layout, hints: Mapping[Any, int]) -> Argument:
    order = layout.order(hints)
    dynamic = [n for n, axis in enumerate(order) if getattr(layout.shape[axis], "free_symbols", ())]
    is_weight = _is_the_models(node) and not dynamic
    why = ""
    if example_of(node).grad_fn is not None:
        why = "that gradients flow through.\nCall the model under torch.no_grad()."
    elif not layout.is_dense(hints) and _is_copied_for_its_gaps(node):
        why = "with gaps in its memory, or to a reshaped copy of one.\nPass a contiguous tensor."
    return Argument(node, Kind.WEIGHT if is_weight else Kind.TENSOR, order, dynamic, (0, 0), why)


def _is_copied_for_its_gaps(input: Node) -> bool:
    """Whether a call like `reshape` copies this input, whose memory has gaps.

    The compiled code gets the input without the gaps, and there the copy would be the input itself.
    """
    return any(
        getattr(node.target, "__name__", node.target) in _MAY_COPY
        and storage_of(node.all_input_nodes[0]) == storage_of(input) != storage_of(node)
        for node in input.graph.nodes
        if node.all_input_nodes
    )
