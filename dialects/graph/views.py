"""Which tensors may share memory.

A view shares the memory of its input, and a result of `graph.if` that of what either branch yields.
Every other tensor owns its memory.
"""

from collections.abc import Callable, Iterable, Iterator

from xdsl.ir import OpResult, SSAValue

from ..aten import AliasingOp
from .control import IfOp, YieldOp


def owners(value: SSAValue) -> list[SSAValue]:
    """The tensors that own the memory which `value` may alias."""
    return [found for found in _reachable([value], _sources) if not _sources(found)]


def views(*values: SSAValue) -> list[SSAValue]:
    """`values`, and all that may be views of them."""
    return _reachable(values, _direct_views)


def _sources(value: SSAValue) -> list[SSAValue]:
    if isinstance(value.owner, AliasingOp):
        return [value.owner.input]
    if isinstance(value, OpResult) and isinstance(value.op, IfOp):
        return [end.values[value.index] for end in value.op.yields]
    return []


def _direct_views(value: SSAValue) -> Iterator[SSAValue]:
    for use in value.uses:
        if isinstance(use.operation, AliasingOp):
            yield from use.operation.results
        elif isinstance(use.operation, YieldOp):
            if isinstance(branching := use.operation.parent_op(), IfOp):
                yield branching.results[use.index]


def _reachable(
    start: Iterable[SSAValue], neighbours: Callable[[SSAValue], Iterable[SSAValue]]
) -> list[SSAValue]:
    found = list(seen := dict.fromkeys(start))
    for value in found:
        for neighbour in neighbours(value):
            if neighbour not in seen:
                seen[neighbour] = None
                found.append(neighbour)
    return found
