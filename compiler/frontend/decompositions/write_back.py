"""Where PyTorch goes wrong, or a long way round, in turning a write into a new value."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._decomp.decompositions import unfold_backward
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import ExportedProgram
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils import _pytree as pytree

from ....errors import CompileError
from ..fx.calls import graph_modules, name_of
from ..fx.locations import source_of
from ..fx.storage import written_by
from .table import aten, decomposes

_EXPANDING = {
    f"aten.{x}" for x in ("expand", "expand_as", "broadcast_to", "broadcast_tensors", "meshgrid")
}


@contextmanager
def identities_as_aliases(program: ExportedProgram) -> Iterator[None]:
    """Decomposed, a dropout in eval mode would be a clone, and hide writes."""
    modules = graph_modules(program)
    nodes = (node for module in modules for node in module.graph.nodes if _is_identity(node))
    calls = {node: (node.target, node.args, node.kwargs) for node in nodes}

    def rewrite(calls: dict[Node, Any]) -> None:
        for node, call in calls.items():
            node.target, node.args, node.kwargs = call
        for module in modules if calls else ():
            module.recompile()

    rewrite({node: (aten.alias.default, (node.all_input_nodes[0],), {}) for node in calls})
    try:
        yield
    finally:
        rewrite(calls)  # the program may be the user's


def _is_identity(node: Node) -> bool:
    if name_of(node) in _EXPANDING and torch.is_tensor(result := node.meta["val"]):
        return statically_known_true(
            sym_eq(node.all_input_nodes[0].meta["val"].shape, result.shape)
        )
    return node.target is aten.dropout.default


def copies_kept() -> AbstractContextManager[object]:
    """PyTorch drops the last `copy_` into a buffer, also one that broadcasts or converts."""
    name = "torch.export.exported_program._remove_unnecessary_copy_op_pass"
    return patch(name, lambda module, signature: (module, signature))


@decomposes(aten.select_scatter.default)
def select_scatter(input: torch.Tensor, src: torch.Tensor, dim: int, index: int) -> torch.Tensor:
    """PyTorch's own is a `where` over the whole tensor, which could not be done in place."""
    start = index + input.shape[dim] if index < 0 else index
    return torch.slice_scatter(input, src.unsqueeze(dim), dim, start, start + 1)


def checked_inverses(program: ExportedProgram) -> dict[Any, Callable[..., Any]]:
    """A write through `unfold` goes back by `unfold_backward`, which zeroes the gaps."""
    inverse = aten.unfold_backward.default
    is_asked_for = program.graph.find_nodes(op="call_function", target=inverse)
    return {} if is_asked_for else {inverse: _from_windows}


def _from_windows(
    windows: torch.Tensor, shape: Sequence[int], axis: int, size: int, step: int
) -> torch.Tensor:
    if shape and not statically_known_true(windows.shape[axis % len(shape)] * size == shape[axis]):
        raise CompileError(
            "The model writes through `unfold`, and its windows may leave elements out, "
            "which PyTorch's export would set to zero.\nWrite through a slice instead."
        )
    return unfold_backward(windows, list(shape), axis, size, step)


def refuse_writes_through_expand(program: ExportedProgram) -> None:
    """They go back as `old + (new - old)`, which rounds, and is NaN where `old` is infinite."""
    for module in graph_modules(program):
        behind: dict[Node, Node] = {}  # for each node that may be a view of an expanded tensor
        for node in module.graph.nodes:
            written = [x for x in written_by(node) if x in behind]
            if any(x.meta["val"].is_floating_point() and _is_expanded(x, behind) for x in written):
                raise CompileError(
                    f"The model writes through `expand`, at {source_of(node)}, which PyTorch's "
                    "export would not follow exactly.\nWrite to a clone, or to the tensor itself."
                )
            source: Any = node.args[0] if node.args else None
            if name_of(node) in _EXPANDING and not _is_identity(node):
                behind[node] = node
            elif isinstance(source, Node) and source in behind and _may_be_view(node):
                behind[node] = source


def _may_be_view(node: Node) -> bool:
    return node.target is operator.getitem or getattr(node.target, "is_view", False)


def _is_expanded(node: Node, behind: Mapping[Node, Node]) -> bool:
    """Operators like `reshape` and `to` may copy. Only running them tells."""
    while (source := behind[node]) is not node:
        if isinstance(base := source.meta["val"], FakeTensor):
            call: Any = node.target
            args, kwargs = map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
            with base.fake_mode:
                view = pytree.tree_leaves(call(*args, **kwargs))[0]
            if view.untyped_storage() is not base.untyped_storage():
                return False
        node = source
    return True
