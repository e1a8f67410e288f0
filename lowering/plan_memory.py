"""plan-memory: gives each tensor a home, in the caller's outputs or in one arena.

Tensors that are never alive together share bytes. Their order in the arena is chosen for one
typical set of sizes, and the offsets are then derived as expressions that hold for all sizes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from xdsl.builder import Builder
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint

from ..dialects.graph import FuncOp, SizeRange
from ..dialects.home import Home, HomeAttr
from ..dialects.index import Expr, Var, at_most, ceil_div, maximum
from ..dialects.kernel import MapOp, kernel_of
from ..dialects.syntax import ExprsAttr
from ..dialects.tensor import TensorType
from .kernel_builder import KernelBuilder, Tensor

CACHE_LINE = 64
TYPICAL_SIZE = 128


@dataclass(eq=False)
class _Buffer:
    kernel: MapOp
    size: Expr
    typical_size: int
    last_use: int
    rivals: list["_Buffer"] = field(default_factory=list)
    """The buffers that are alive at some time when this one is."""
    typical_offset: int = -1
    offset: Expr = field(default_factory=Expr)


class PlanMemory(ModulePass):
    name = "plan-memory"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        function = FuncOp.of(op)
        _place_outputs(function)
        buffers = _intermediates(function)
        for buffer in sorted(buffers, key=lambda buffer: -buffer.typical_size):
            buffer.typical_offset = _lowest_gap(buffer)
        for buffer in sorted(buffers, key=lambda buffer: buffer.typical_offset):
            below = [r for r in buffer.rivals if r.typical_offset < buffer.typical_offset]
            buffer.offset = _end_of(below)
            buffer.kernel.home = HomeAttr(Home("arena", buffer.offset))
        function.arena = ExprsAttr((_end_of(buffers),))


def padded_bytes(type: TensorType) -> Expr:
    """Every tensor starts on a cache line."""
    return ceil_div(type.elements * type.dtype.numpy.itemsize, CACHE_LINE) * CACHE_LINE


def _place_outputs(function: FuncOp) -> None:
    """Outputs belong to the caller, so an input, a weight or a repeated value is copied."""
    terminator = function.terminator
    for position, value in enumerate(list(terminator.values)):
        if not isinstance(value.owner, MapOp) or value.owner.home is not None:
            b = KernelBuilder(Builder(InsertPoint.before(terminator)), terminator)
            original = Tensor(b, value)
            value = b.map(original.shape, original.broadcast, original.dtype).value
            terminator.operands[position] = value
        assert isinstance(value.owner, MapOp)
        value.owner.home = HomeAttr(Home("output", Expr.of(position)))


def _typical(size: SizeRange) -> int:
    return min(max(TYPICAL_SIZE, size.least), size.most or max(TYPICAL_SIZE, size.least))


def _intermediates(function: FuncOp) -> list[_Buffer]:
    typical = {Var(size.name, is_size=True): _typical(size) for size in function.sizes.data}
    time = {op: position for position, op in enumerate(function.block.ops)}
    buffers: list[_Buffer] = []
    alive: list[_Buffer] = []
    for kernel, now in time.items():
        if not isinstance(kernel, MapOp) or kernel.home is not None:
            continue
        size = padded_bytes(kernel.result.type)
        uses = (time[kernel_of(use.operation) or kernel] for use in kernel.result.uses)
        # A buffer that is empty at the typical sizes needs its own place all the same.
        buffer = _Buffer(kernel, size, max(size.evaluate(typical), 1), max(uses, default=now))
        alive = [other for other in alive if other.last_use >= now]
        for other in alive:
            other.rivals.append(buffer)
            buffer.rivals.append(other)
        alive.append(buffer)
        buffers.append(buffer)
    return buffers


def _lowest_gap(buffer: _Buffer) -> int:
    offset = 0
    for rival in sorted(buffer.rivals, key=lambda rival: rival.typical_offset):
        if rival.typical_offset >= offset + buffer.typical_size:
            break
        if rival.typical_offset >= 0:
            offset = max(offset, rival.typical_offset + rival.typical_size)
    return offset


def _end_of(buffers: Sequence[_Buffer]) -> Expr:
    """An offset that is past all of `buffers`, whatever the sizes."""
    end = Expr()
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
