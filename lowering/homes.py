"""Which tensors are computed straight into memory that is not their own, and which need a copy.

A branch computes what it yields into the result of its `graph.if`, and a scatter works in the
memory of its base. Results go to the caller's outputs, and written values to what they overwrite.
"""

from collections.abc import Iterator
from typing import TypeVar

from xdsl.builder import Builder
from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue
from xdsl.rewriter import InsertPoint

from ..dialects import aliases
from ..dialects.graph import FuncOp, IfOp, WriteOp, ops_in
from ..dialects.home import Home, HomeAttr
from ..dialects.index import Expr
from ..dialects.kernel import CheckOp, ScatterOp, TensorOp
from .kernel_builder import KernelBuilder, Tensor

Op = TypeVar("Op", bound=Operation)


class Timeline:
    """The order of the graph's ops. A branch not taken counts as if it ran."""

    def __init__(self, function: FuncOp) -> None:
        self.time = {op: position for position, op in enumerate(ops_in(function.block))}

    def last_read(self, *values: SSAValue) -> int:
        return max(map(self.time.__getitem__, aliases.readers(*values)), default=-1)


def writers(value: SSAValue) -> list[TensorOp]:
    """The kernels that write the memory of `value`, and so share its home."""
    found: list[TensorOp] = []
    pending = [value]
    for current in pending:
        for owner in aliases.owners(current):
            if isinstance(kernel := owner.owner, TensorOp):
                found.append(kernel)
                pending += [kernel.base] if isinstance(kernel, ScatterOp) else []
    return found


def settle(value: SSAValue, home: Home) -> None:
    for kernel in writers(value):
        kernel.home = HomeAttr(home)


def place_outside_the_arena(function: FuncOp) -> None:
    _copy_what_branches_do_not_own(function)
    _copy_bases_that_live_on(function)
    _place_outputs(function)
    _place_writes(function)


def _copy_what_branches_do_not_own(function: FuncOp) -> None:
    for end in (end for op in list(_ops(function, IfOp)) for end in op.yields):
        for position, value in enumerate(list(end.values)):
            if not _is_computed_beside(value, end) or value in end.values[:position]:
                _copy(end, position)


def _copy_bases_that_live_on(function: FuncOp) -> None:
    timeline = Timeline(function)
    shared = [
        scatter
        for scatter in _ops(function, ScatterOp)
        if not _is_computed_beside(scatter.base, scatter)
        or scatter.base in scatter.inputs()
        or timeline.last_read(scatter.base) > timeline.time[scatter]
    ]
    for scatter in shared:
        _copy(scatter, 0)


def _place_outputs(function: FuncOp) -> None:
    """Outputs belong to the caller, so an input, a weight or a repeated value is copied."""
    end = function.terminator
    for position, value in enumerate(list(end.values)):
        if not _is_homeless(value):
            value = _copy(end, position, before=next(iter(function.writes), end))
        settle(value, Home("output", Expr.of(position)))


def _place_writes(function: FuncOp) -> None:
    """A value overwrites its target early only if nothing later reads that, or can fail."""
    timeline, writes = Timeline(function), function.writes
    last_check = max((timeline.time[check] for check in _ops(function, CheckOp)), default=-1)
    late: list[WriteOp] = []
    for write in writes:
        start = min((timeline.time[kernel] for kernel in writers(write.value)), default=-1)
        if _is_homeless(write.value) and start > max(timeline.last_read(write.target), last_check):
            settle(write.value, _home_of(write.target, function))
        else:
            late.append(write)
    for write in late:
        settle(_copy(write, 0, before=writes[0]), _home_of(write.target, function))


def _home_of(target: SSAValue, function: FuncOp) -> Home:
    if isinstance(target, BlockArgument):
        return Home("input", Expr.of(target.index))
    position = next(n for n, state in enumerate(function.states) if state is target.owner)
    return Home("state", Expr.of(position))


def _ops(function: FuncOp, kind: type[Op]) -> Iterator[Op]:
    return (op for op in ops_in(function.block) if isinstance(op, kind))


def _is_computed_beside(value: SSAValue, user: Operation) -> bool:
    is_computed = isinstance(value, OpResult) and isinstance(value.op, TensorOp | IfOp)
    return is_computed and value.owner.parent is user.parent


def _is_homeless(value: SSAValue) -> bool:
    return any(kernel.home is None for kernel in writers(value))


def _copy(user: Operation, position: int, before: Operation | None = None) -> SSAValue:
    """Give `user` a copy of one of its operands."""
    b = KernelBuilder(Builder(InsertPoint.before(before or user)), user)
    copy = user.operands[position] = Tensor(b, user.operands[position]).copy().value
    return copy
