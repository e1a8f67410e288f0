"""plan-memory: places each tensor in one arena, unless buffer_assignment.py has a buffer for it.

Tensors that are never alive together share bytes. Their order in the arena is chosen for one
typical set of sizes, and the offsets are then derived as expressions that hold for all sizes.
A tensor lies above those from before the last `graph.size`, whose offsets cannot depend on that.
"""

from bisect import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, OpResult, SSAValue
from xdsl.passes import ModulePass

from ....abi import CACHE_LINE
from ....dialects.graph import ControlOp, FuncOp, SizeRange
from ....dialects.index import Expr, Var, at_most, ceil_div, maximum
from ....dialects.kernel import TensorOp
from ....dialects.kernel.allocation import Allocation
from ....dialects.syntax import ExprsAttr
from ....dialects.tensor import TensorType, type_of
from ...compilation import Compilation
from ..select_schedules import SelectSchedules
from .buffer_assignment import (
    Timeline,
    assign,
    holders,
    is_unbounded,
    place_outside_the_arena,
    writers,
)

TYPICAL_SIZE = 128
# Planning compares the tensors that are alive together. Past this many, some share with no other.
MOST_INTERFERING = 64


@dataclass(eq=False)
class _Buffer:
    tensor: SSAValue
    size: Expr
    typical_size: int
    first_use: int
    last_use: int
    data_sizes_before: int
    """How many `graph.size` ops without a bound come before its first use."""
    interfering: list["_Buffer"] = field(default_factory=list)
    """The buffers that are alive at some time when this one is."""
    typical_offset: int = -1
    offset: Expr = field(default_factory=Expr)


class PlanMemory(ModulePass):
    name = "plan-memory"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        function = FuncOp.of(op)
        for scatter, why_not in place_outside_the_arena(function).items():
            message = f"copied whole, since {why_not}" if why_not else "updated in place"
            Compilation.of(ctx).remark(self.name, scatter, why_not is None, message)
        buffers, floor = _intermediates(function), Expr()
        apart = _find_interference(buffers)
        for buffer in apart:
            assign(buffer.tensor, Allocation("arena", floor))
            floor += buffer.size
        buffers = [buffer for buffer in buffers if buffer not in apart]
        for buffer in sorted(
            buffers, key=lambda buffer: (buffer.data_sizes_before, -buffer.typical_size)
        ):
            buffer.typical_offset = _lowest_gap(buffer)
        for buffer in sorted(buffers, key=lambda buffer: buffer.typical_offset):
            below = [r for r in buffer.interfering if r.typical_offset < buffer.typical_offset]
            buffer.offset = _end_of(below, floor)
            assign(buffer.tensor, Allocation("arena", buffer.offset))
        known = [
            buffer for buffer in buffers if not (buffer.offset + buffer.size).is_data_dependent
        ]
        function.arena = ExprsAttr((_end_of(known, floor),))
        SelectSchedules().apply(ctx, op)  # for the copies, and the kernels that pack


def padded_bytes(type: TensorType) -> Expr:
    """The bytes of a tensor, rounded up so that every tensor starts on a cache line."""
    return ceil_div(type.bytes, CACHE_LINE) * CACHE_LINE


def _typical(size: SizeRange) -> int:
    return min(max(TYPICAL_SIZE, size.least), size.most or max(TYPICAL_SIZE, size.least))


def typical_sizes(function: FuncOp) -> dict[Var, int]:
    typical = {size.name: _typical(size) for size in function.sizes.data}
    typical |= dict.fromkeys(function.data_sizes, TYPICAL_SIZE)
    sizes = {Var(name, is_size=True): value for name, value in typical.items()}
    return sizes | {size: int(most.evaluate(sizes)) for size, most in function.bounds.items()}


def lifetimes(function: FuncOp, timeline: Timeline) -> Iterator[tuple[SSAValue, int, int]]:
    """Yields the live range of each buffer that kernels write: a tensor, its first and last use."""
    covered: set[TensorOp] = set()
    for tensor in _last_holders_first(function.block):
        if tensor.owner in covered:
            continue  # without a walk along its chain of scatters
        if (kernels := writers(tensor)) and kernels[0] not in covered:
            covered.update(kernels)
            values = holders(tensor)
            times = [timeline.time[value.op] for value in values if isinstance(value, OpResult)]
            yield tensor, min(times), max(*times, timeline.last_read(*values))


def _intermediates(function: FuncOp) -> list[_Buffer]:
    typical, timeline = typical_sizes(function), Timeline(function)
    findings = [time for op, time in timeline.time.items() if is_unbounded(op)]
    bounds = function.bounds
    buffers: list[_Buffer] = []
    for tensor, first_use, last_use in lifetimes(function, timeline):
        if writers(tensor)[0].allocation is not None:
            continue
        size = padded_bytes(type_of(tensor)).substitute(bounds)
        # A buffer that is empty at the typical sizes needs its own place all the same.
        typical_size = max(int(size.evaluate(typical)), 1)
        buffers.append(
            _Buffer(tensor, size, typical_size, first_use, last_use, bisect(findings, first_use))
        )
    return sorted(buffers, key=lambda buffer: buffer.first_use)


def _find_interference(buffers: Sequence[_Buffer]) -> dict[_Buffer, None]:
    """Fills in each buffer's `interfering`, and returns the buffers that share memory with none.

    Where too many are alive together, those that would stay alive longest are set apart.
    """
    alive: list[_Buffer] = []
    apart: dict[_Buffer, None] = {}
    for buffer in buffers:
        alive = [other for other in alive if other.last_use >= buffer.first_use]
        for other in alive:
            other.interfering.append(buffer)
            buffer.interfering.append(other)
        alive.append(buffer)
        if len(known := [x for x in alive if not x.size.is_data_dependent]) > MOST_INTERFERING:
            alive.remove(longest := max(known, key=lambda other: other.last_use))
            apart[longest] = None
    for buffer in buffers:
        buffer.interfering = [other for other in buffer.interfering if other not in apart]
    return apart


def _last_holders_first(block: Block) -> Iterator[SSAValue]:
    """Yields each tensor before the bases and the yielded tensors whose memory it takes over."""
    for op in reversed(block.ops):
        yield from op.results
        if isinstance(op, ControlOp):
            for region in op.regions:
                yield from _last_holders_first(region.block)


def _lowest_gap(buffer: _Buffer) -> int:
    earlier = (
        other for other in buffer.interfering if other.data_sizes_before < buffer.data_sizes_before
    )
    offset = max((other.typical_offset + other.typical_size for other in earlier), default=0)
    for other in sorted(buffer.interfering, key=lambda other: other.typical_offset):
        if other.typical_offset >= offset + buffer.typical_size:
            break
        if other.typical_offset >= 0:
            offset = max(offset, other.typical_offset + other.typical_size)
    return offset


def _end_of(buffers: Sequence[_Buffer], floor: Expr) -> Expr:
    """An offset that is past all of `buffers`, whatever the sizes."""
    end = floor
    for other in dict.fromkeys(buffer.offset + buffer.size for buffer in buffers):
        if at_most(other, end):
            continue
        # Taking the larger of each coefficient keeps the result a short polynomial.
        terms = dict(end.terms), dict(other.terms)
        both = Expr.sum((m, max(t.get(m, 0) for t in terms)) for m in terms[0] | terms[1])
        if at_most(end, other):
            end = other
        else:
            end = both if at_most(end, both) and at_most(other, both) else maximum(end, other)
    return end
