"""Which tensors may share memory, and who reads it.

A view shares the memory of its input, and a result of `graph.if` that of what either branch yields.
Every other tensor owns its memory. remove-aliases and plan-memory both decide by this analysis.
"""

from collections.abc import Callable, Iterable, Iterator

from xdsl.ir import Operation, OpResult, SSAValue

from .aten import AliasingOp
from .graph import IfOp, ReturnOp, WriteOp, YieldOp
from .kernel import kernel_of


def owners(value: SSAValue) -> list[SSAValue]:
    """The tensors whose memory `value` may be, or be a part of."""
    return [found for found in _reachable([value], _sources) if not _sources(found)]


def views(*values: SSAValue) -> list[SSAValue]:
    """`values`, and all that may be views of them."""
    return _reachable(values, _direct_views)


def readers(*values: SSAValue) -> Iterator[Operation]:
    """The ops of the graph that read `values` or a view of them, once for each use."""
    for use in (use for view in views(*values) for use in view.uses):
        if not isinstance(use.operation, WriteOp) or use.index == 0:
            yield kernel_of(use.operation) or use.operation


def last_readers(value: SSAValue) -> list[Operation]:
    """The writes and the return, with which the graph ends, that read `value` or a view of it."""
    return [op for op in readers(value) if isinstance(op, WriteOp | ReturnOp)]


def is_read_from(write: WriteOp, value: SSAValue) -> bool:
    """Whether `value`, or a view of it, is read by `write` or by anything after it."""
    return any(op is write or write.is_before_in_block(op) for op in last_readers(value))


def overwrites(value: SSAValue) -> list[WriteOp]:
    """The writes that may change the memory of `value`."""
    uses = (use for owner in owners(value) for use in owner.uses)
    return [use.operation for use in uses if isinstance(use.operation, WriteOp) and use.index == 1]


def times_returned(*values: SSAValue) -> int:
    """How many of the function's results may be `values` or views of them."""
    return sum(isinstance(op, ReturnOp) for op in readers(*values))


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
