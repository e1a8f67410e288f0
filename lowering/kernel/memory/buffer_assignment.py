"""Buffer assignment: which tensors are computed straight into another buffer, and which are copied.

A branch computes what it yields into the result of its `graph.if`, a scatter works in the memory
of its base, and a loop in that of its first values. Results go to the caller's outputs, and written
values to what they overwrite. So does a chain of scatters that starts from that.
"""

from collections.abc import Iterator
from itertools import starmap
from typing import TypeVar

from xdsl.builder import Builder
from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue
from xdsl.rewriter import InsertPoint

from ....dialects import aliases
from ....dialects.graph import ControlOp, FuncOp, IfOp, RepeatOp, RequireOp, SizeOp, WriteOp, ops_in
from ....dialects.index import Expr
from ....dialects.kernel import CheckOp, ScatterOp, TensorOp
from ....dialects.kernel.allocation import Allocation, AllocationAttr
from ....dialects.source import inherit
from ....dialects.tensor import shape_of, type_of
from ...to_kernel.builder import KernelBuilder, Tensor

Op = TypeVar("Op", bound=Operation)


class Timeline:
    """The order of the graph's ops. A branch not taken counts as if it ran."""

    def __init__(self, function: FuncOp) -> None:
        self.time = {op: position for position, op in enumerate(ops_in(function.block))}

    def last_read(self, *values: SSAValue) -> int:
        reads = ((value, reader) for value in values for reader in aliases.readers(value))
        return max(starmap(self._end_of_reading, reads), default=-1)

    def _end_of_reading(self, value: SSAValue, reader: Operation) -> int:
        """The time of the last read of `value` by `reader`.

        A loop may read a value from outside it again until its last iteration ends.
        """
        end, outer = reader, reader.parent_op()
        while isinstance(outer, ControlOp) and not outer.is_ancestor(value.owner):
            end = outer.yields[0] if isinstance(outer, RepeatOp) else end
            outer = outer.parent_op()
        return self.time[end]


def holders(value: SSAValue) -> list[SSAValue]:
    """The values that share a buffer: `value`, and the tensors whose memory it takes over."""
    found = list(seen := {value: None})
    for current in found:
        for earlier in _taken_over_by(current):
            if earlier not in seen:
                seen[earlier] = None
                found.append(earlier)
    return found


def _taken_over_by(value: SSAValue) -> list[SSAValue]:
    if not isinstance(value, OpResult):
        return []
    match value.op:
        case ScatterOp(base=SSAValue() as base):
            return [base]
        case IfOp(yields=yields):
            return [end.values[value.index] for end in yields]
        case RepeatOp(initial=initial, carried=carried, yields=(end,)):
            return [values[value.index] for values in (initial, carried, end.values)]
    return []


def writers(value: SSAValue) -> list[TensorOp]:
    """The kernels that write the memory of `value`, and so share its allocation."""
    return [holder.owner for holder in holders(value) if isinstance(holder.owner, TensorOp)]


def assign(value: SSAValue, allocation: Allocation) -> None:
    for kernel in writers(value):
        kernel.allocation = AllocationAttr(allocation)


def updates_of(write: WriteOp) -> list[ScatterOp]:
    """The chain of scatters that turns the write's target into its value, or an empty list."""
    chain, value = list[ScatterOp](), write.value
    while isinstance(scatter := value.owner, ScatterOp) and scatter.base is not None:
        chain.append(scatter)
        value = scatter.base
    return chain[::-1] if value is write.target else []


def place_outside_the_arena(function: FuncOp) -> dict[ScatterOp, str | None]:
    """Assign the buffers of outputs, inputs and states, and insert the copies that are needed.

    Returns, for the first scatter of each write's updates, why its base is copied, or else None.
    """
    _copy_what_branches_do_not_own(function)
    verdicts = _place_updates(function)
    _copy_bases_that_live_on(function)
    _copy_what_loops_carry(function)
    _place_outputs(function)
    _place_writes(function)
    return verdicts


def _place_updates(function: FuncOp) -> dict[ScatterOp, str | None]:
    timeline, verdicts = Timeline(function), dict[ScatterOp, str | None]()
    last_failure = _last_failure(function, timeline)
    for write in function.writes:
        if not (chain := updates_of(write)):
            continue
        if any(_is_read_again(op.operands[0], op, timeline) for op in chain):
            verdicts[chain[0]] = "its old value is read by the update, or after it"
        elif timeline.time[chain[0]] < last_failure:
            verdicts[chain[0]] = "the call may still be refused after the update"
        else:
            verdicts[chain[0]] = None
            assign(write.value, _allocation_of(write.target, function))
    return verdicts


def _last_failure(function: FuncOp, timeline: Timeline) -> int:
    """The time of the last op that may fail the call, or -1.

    Memory for data-dependent sizes is requested before the first update. If a region has a tensor
    of such a size, the call may fail at any time.
    """
    inner = (x for op in timeline.time if op.parent is not function.block for x in op.results)
    bounds = function.bounds
    if any(type_of(tensor).elements.substitute(bounds).is_data_dependent for tensor in inner):
        return len(timeline.time)
    return max((time for op, time in timeline.time.items() if may_fail(op)), default=-1)


def _is_read_again(base: SSAValue, scatter: ScatterOp, timeline: Timeline) -> bool:
    return base in scatter.inputs() or timeline.last_read(base) > timeline.time[scatter]


def _copy_what_branches_do_not_own(function: FuncOp) -> None:
    for end in (end for op in list(_ops(function, IfOp)) for end in op.yields):
        for position, value in enumerate(list(end.values)):
            if not _is_computed_beside(value, end) or value in end.values[:position]:
                _copy(end, position)


def _copy_bases_that_live_on(function: FuncOp) -> None:
    timeline = Timeline(function)

    def lives_on(op: Operation, position: int) -> bool:
        if isinstance(op, ScatterOp) and op.allocation is not None:
            return False
        base = op.operands[position]
        is_read_inside = any(op is not r and op.is_ancestor(r) for r in aliases.readers(base))
        return (
            not (_is_computed_beside(base, op) or _is_updated_in_place(base, op))
            or base in op.operands[:position]
            or (base in op.inputs() if isinstance(op, ScatterOp) else is_read_inside)
            or timeline.last_read(base) > timeline.time[op]
        )

    takers = (op for op in timeline.time if isinstance(op, ScatterOp | RepeatOp))
    shared = [(op, n) for op in takers for n in range(len(op.operands)) if lives_on(op, n)]
    for op, position in shared:
        _copy(op, position)


def _is_updated_in_place(base: SSAValue, scatter: Operation) -> bool:
    """Whether `base` is loop-carried, and the result of `scatter` is its next value."""
    loop = scatter.parent_op()
    if not isinstance(loop, RepeatOp) or base not in loop.carried:
        return False
    following = loop.yields[0].values[loop.carried.index(base)]
    return isinstance(scatter, ScatterOp) and following is scatter.result


def _copy_what_loops_carry(function: FuncOp) -> None:
    """Copy the loop-carried values at the end of an iteration, when the old ones are dead."""
    for loop in list(_ops(function, RepeatOp)):
        (end,) = loop.yields
        moved = [n for n, old in enumerate(loop.carried) if old not in holders(end.values[n])[:2]]
        for position in moved:
            if set(holders(end.values[position])) & set(loop.carried):  # as in a swap
                _copy(end, position)
        for position in moved:
            _copy(end, position)


def _place_outputs(function: FuncOp) -> None:
    """Assign the output buffers. The caller owns them, so inputs, weights and repeats are copied.

    An output of data-dependent size stays in the arena, and the runtime takes it from there.
    """
    end = function.terminator
    for position, value in enumerate(list(end.values)):
        if not _is_unassigned(value):
            value = _copy(end, position, before=next(iter(function.writes), end))
        if not is_data_dependent(value):
            assign(value, Allocation("output", Expr.of(position)))


def is_data_dependent(tensor: SSAValue) -> bool:
    return any(extent.is_data_dependent for extent in shape_of(tensor))


def _place_writes(function: FuncOp) -> None:
    """Compute each written value straight into its target, or else copy it there at the end.

    It overwrites its target early only if nothing later reads the target, or can fail.
    """
    timeline, writes = Timeline(function), function.writes
    last_check = _last_failure(function, timeline)
    if any(map(is_unbounded, timeline.time)):  # then the arena may turn out too small at any time
        last_check = len(timeline.time)
    late: list[WriteOp] = []
    for write in writes:
        if any(op.allocation is not None for op in updates_of(write)[:1]):
            continue
        start = min((timeline.time[kernel] for kernel in writers(write.value)), default=-1)
        if _is_unassigned(write.value) and start > max(
            timeline.last_read(write.target), last_check
        ):
            assign(write.value, _allocation_of(write.target, function))
        else:
            late.append(write)
    for write in late:
        assign(_copy(write, 0, before=writes[0]), _allocation_of(write.target, function))


def may_fail(op: Operation) -> bool:
    """Whether `op` can fail the call. A data-dependent size may need more memory than there is."""
    is_checked = isinstance(op, CheckOp) or (isinstance(op, RequireOp) and not op.is_known_ahead)
    return is_checked or is_unbounded(op)


def is_unbounded(op: Operation) -> bool:
    return isinstance(op, SizeOp) and op.most is None


def _allocation_of(target: SSAValue, function: FuncOp) -> Allocation:
    if isinstance(target, BlockArgument):
        return Allocation("input", Expr.of(target.index))
    position = next(n for n, state in enumerate(function.states) if state is target.owner)
    return Allocation("state", Expr.of(position))


def _ops(function: FuncOp, kind: type[Op]) -> Iterator[Op]:
    return (op for op in ops_in(function.block) if isinstance(op, kind))


def _is_computed_beside(value: SSAValue, user: Operation) -> bool:
    is_computed = isinstance(value, OpResult) and isinstance(value.op, TensorOp | ControlOp)
    return is_computed and value.owner.parent is user.parent


def _is_unassigned(value: SSAValue) -> bool:
    return any(kernel.allocation is None for kernel in writers(value))


def _copy(user: Operation, position: int, before: Operation | None = None) -> SSAValue:
    """Give `user` a copy of one of its operands."""
    b = KernelBuilder(Builder(InsertPoint.before(before or user)), user)
    original = user.operands[position]
    copy = user.operands[position] = Tensor(b, original).copy().value
    assert isinstance(copy, OpResult)
    inherit(copy.op, (original.op if isinstance(original, OpResult) else user).location)
    return copy
