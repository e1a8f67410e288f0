"""Which nodes share memory, and where the result of a model depends on that."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree

from .calls import name_of

# These return a view of their operand if its strides allow, and otherwise a copy.
_VIEW_OR_COPY = {f"aten.{x}" for x in ("contiguous", "reshape", "reshape_as", "flatten", "ravel")}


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
    """The calls like `reshape` after which a write tells a view from a copy."""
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
    parameters = getattr(getattr(node.target, "_schema", None), "arguments", ())
    given = dict(zip((x.name for x in parameters), node.args, strict=False)) | node.kwargs
    written = [given.get(x.name) for x in parameters if x.alias_info and x.alias_info.is_write]
    return [x for x in pytree.tree_leaves(written) if isinstance(x, Node)]


def memory_of(node: Node) -> int | None:
    """Equal for the nodes whose tensors shared memory in the trace."""
    example = node.meta.get("val")
    if not isinstance(example, torch.Tensor) or example.layout is not torch.strided:
        return None
    with torch._C.DisableTorchFunction():
        return example.untyped_storage()._cdata


def owner_of(node: Any) -> Any:
    """The node that made the memory which this one may be a view of."""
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
