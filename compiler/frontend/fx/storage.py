"""Which nodes share memory, and where the result of a model depends on that."""

import operator
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Graph, Node
from torch.nn.parameter import is_lazy

from ..torch_compat import memory_id, without_torch_functions
from .calls import name_of, written_arguments

# These return a view of their operand if its strides allow, and otherwise a copy.
_VIEW_OR_COPY = {f"aten.{x}" for x in ("contiguous", "reshape", "reshape_as", "flatten", "ravel")}
SHARES_MEMORY = (
    "The model writes to a tensor that shares memory with another of its own.\n"
    "Give each its own memory, with .clone()."
)


def addressed_inputs(program: ExportedProgram) -> set[int]:
    """The leaves of the arguments on which the model itself calls `as_strided`."""
    calls = (node for node in program.graph.nodes if name_of(node).startswith("aten.as_strided"))
    return _leaves_among(program, {owner_of(call.args[0]) for call in calls})


def reshaped_inputs(program: ExportedProgram) -> set[int]:
    """The leaves of the arguments whose strides decide what a write reaches."""
    waiting = [node.all_input_nodes[0] for node in telling_reshapes(program.graph)]
    sources = set(waiting)
    while waiting:  # a result takes the order of its axes from its operands
        new = set(waiting.pop().all_input_nodes) - sources
        sources |= new
        waiting += (node for node in new if torch.is_tensor(node.meta.get("val")))
    return _leaves_among(program, sources)


def telling_reshapes(graph: Graph) -> Iterator[Node]:
    """Yields the calls like `reshape` where a later write makes a view differ from a copy."""
    writes = [(node, x) for node in graph.nodes for x in written_by(node)]
    owners = {owner_of(target) for _, target in writes}
    for reshape in (x for x in graph.nodes if name_of(x) in _VIEW_OR_COPY):
        if (owner := owner_of(reshape)) not in owners:
            continue
        new = set(_views_of(reshape))
        old = set(_views_of(owner)) - new
        lasts = owner.op == "placeholder"
        for write, target in (x for x in writes if x[0] > reshape):
            others = old if target in new else new if target in old else ()
            is_read = any(user > write for other in others for user in other.users)
            if is_read or (lasts and target in new):
                yield reshape
                break


def written_state(program: ExportedProgram) -> set[str]:
    """The names of the model's own tensors that the graph changes in place."""
    owners = {owner_of(x).name for node in program.graph.nodes for x in written_by(node)}
    specs = program.graph_signature.input_specs
    return {x.target for x in specs if x.target and x.arg.name in owners}


def written_by(node: Node) -> list[Node]:
    return written_arguments(node.target, node.args, node.kwargs)


def memory_of(node: Node) -> int | None:
    """A storage id that is equal for the nodes whose tensors shared memory in the trace."""
    example = node.meta.get("val")
    if not isinstance(example, torch.Tensor) or example.layout is not torch.strided:
        return None
    return memory_id(example)


def owner_of(node: Any) -> Any:
    """The node that allocated this node's memory, following views and in-place operators."""
    while (source := _viewed_by(node)) is not None:
        node = source
    return node


def _viewed_by(node: Any) -> Node | None:
    source = node.args[0] if node.target is operator.getitem else node
    if getattr(source.target, "is_view", False):
        return source.args[0]
    return node.args[0] if node.args and written_by(node) == [node.args[0]] else None


def _views_of(node: Node) -> Iterator[Node]:
    waiting = [node]
    while waiting:
        yield (view := waiting.pop())
        users = [*view.users, *(x for user in view.users for x in user.users)]
        waiting += {user for user in users if _viewed_by(user) is view}


def _leaves_among(program: ExportedProgram, nodes: set[Node]) -> set[int]:
    names = {node.name for node in nodes}
    specs = (s for s in program.graph_signature.input_specs if s.kind is InputKind.USER_INPUT)
    return {leaf for leaf, spec in enumerate(specs) if spec.arg.name in names}


def place_of(tensor: torch.Tensor) -> tuple[Hashable, ...]:
    """A key for the tensor's storage, and for its dtype, shape, strides and offset in that."""
    with without_torch_functions():
        if is_lazy(tensor) or tensor.layout is not torch.strided or tensor.is_nested:
            return (id(tensor),)
        layout = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
        return memory_id(tensor), str(layout)


def is_wrapper(tensor: object) -> bool:
    """Whether it is a tensor of a subclass that keeps its numbers in others, as torchao's do."""
    return hasattr(type(tensor), "__tensor_flatten__")


def plain_tensors_in(tensor: Any) -> list[torch.Tensor]:
    """The tensor itself, or those that it wraps."""
    if not is_wrapper(tensor):
        return [tensor]
    names, _ = tensor.__tensor_flatten__()
    return [x for name in names for x in plain_tensors_in(getattr(tensor, name))]


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two real tensors may have an element in common."""
    if place_of(a)[0] != place_of(b)[0]:
        return False
    first, second = sorted(map(_bytes_of, (a, b)))
    return a is b or second[0] < first[1]


def _bytes_of(tensor: torch.Tensor) -> tuple[int, int]:
    with without_torch_functions():
        start = int(tensor.storage_offset())
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        end = start + 1 + sum((extent - 1) * stride for extent, stride in steps)
        return start * tensor.itemsize, end * tensor.itemsize
