"""What a kernel stands for in the model, and how much work it is."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from xdsl.dialects import arith
from xdsl.dialects.builtin import AnyFloat
from xdsl.ir import Operation, SSAValue

from ...dialects import kernel
from ...dialects.index import Expr, ceil_div, minimum, product
from ...dialects.source import Source, sources_within
from ...dialects.syntax import short_name
from ...dialects.tensor import type_of
from ...lowering.kernel.axes import axes_behind, count_points, extent_of, usual_steps
from ...lowering.kernel.winograd.transforms import tile_of
from ...lowering.target.cpu import Target
from ...lowering.to_loops.schedules.check import screening_tasks
from ...lowering.to_loops.schedules.schedule import schedule_of
from ...lowering.to_loops.tasks import GRAIN_CYCLES, MOST_THREADS, with_threads

_NO_ARITHMETIC = (
    *(arith.ConstantOp, arith.SelectOp, arith.BitcastOp, arith.ExtFOp, arith.TruncFOp),
    *(arith.SIToFPOp, arith.UIToFPOp, kernel.LoadOp),
)
# The maximum, a difference, its exp and the sum of those.
_FLOPS_OF_SOFTMAX = 4


@dataclass(frozen=True)
class Kernel:
    op: kernel.KernelOp
    function: str
    """The name of the kernel's native function. Equal kernels share one."""

    @cached_property
    def sources(self) -> list[Source]:
        """The model's lines behind the kernel. That of its product, or else result, is first."""
        return sources_within(self.op) or [Source()]

    @property
    def flops(self) -> Expr:
        """The number of float operations. A multiply-add counts as 2, any other, even exp, as 1."""
        return sum(map(_flops_of, self.op.walk()), Expr())

    @property
    def bytes(self) -> Expr:
        """The least memory traffic with any cache: what it writes, and each element read, once."""
        return sum(self._traffic(), Expr())

    def tasks(self, target: Target, threads: int) -> Expr:
        """The number of parallel tasks on `threads`. Tasks too small to share count as one."""
        if isinstance(self.op, kernel.CheckOp):
            return screening_tasks(self.op, target).chunks(GRAIN_CYCLES)
        assert isinstance(self.op, kernel.TensorOp)
        parallelism = schedule_of(self.op).parallelism(self.op, target)
        return with_threads(parallelism, min(threads, MOST_THREADS))

    def _traffic(self) -> Iterator[Expr]:
        op, loads = self.op, self.op.loads()
        for tensor in op.inputs():
            reads = (_runs(load.result) for load in loads if load.source is tensor)
            yield _bytes(tensor, minimum(sum(reads, Expr()), type_of(tensor).elements))
        if isinstance(op, kernel.TensorOp):
            is_partial = isinstance(op, kernel.ScatterOp)
            yield _bytes(op.result, product(op.extents) if is_partial else op.result.type.elements)


def operator_of(source: Source) -> str:
    """The name of a source's operator, such as `addmm` for the node `addmm_3`."""
    return short_name(re.sub(r"_\d+$", "", source.node))


def _bytes(tensor: SSAValue, elements: Expr) -> Expr:
    return elements * type_of(tensor).dtype.bits // 8


def _runs(value: SSAValue) -> Expr:
    """How often a value is computed."""
    axes, steps = axes_behind(value), Expr.of(1)
    for axis in list(axes):
        if isinstance(loop := axis.owner.parent_op(), kernel.ReduceOp) and loop.first is not None:
            axes.remove(axis)
            steps *= usual_steps(loop)
    return count_points(axes) * steps


def _flops_of(op: Operation) -> Expr:
    if isinstance(op, kernel.DotOp):
        return _runs(op.result) * product(op.extents) * 2
    if (
        not op.results
        or not isinstance(op.results[0].type, AnyFloat)
        or isinstance(op, _NO_ARITHMETIC)
    ):
        return Expr()
    if not isinstance(op, kernel.LoopOp):
        return _runs(op.results[0])
    steps = product(op.extents)
    if isinstance(op, kernel.ReduceOp):
        return _runs(op.result) * usual_steps(op)
    if isinstance(op, kernel.AttentionOp):
        return _runs(op.result) * steps * 2 + _runs(op.yielded[0]) * _FLOPS_OF_SOFTMAX
    assert isinstance(op, kernel.ContractOp)
    # Winograd's products are made once for each tile. Its transforms are not counted.
    tiles = product(
        ceil_div(extent_of(axis), tile_of(op.extents[0].evaluate({}))) for axis in op.tiled
    )
    return count_points(axes_behind(op.result) - set(op.tiled)) * tiles * steps * 2
