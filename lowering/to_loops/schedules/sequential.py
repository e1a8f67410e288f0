"""The schedules for scans and scatters, whose elements have to be taken in order."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Self

from xdsl.dialects import arith
from xdsl.ir import SSAValue

from ....dialects.index import Expr, flatten
from ....dialects.kernel import ScanOp, ScatterOp, TensorOp
from ....dialects.tensor import DType
from ...kernel.axes import count_points, unflatten
from ...target.cpu import Target
from ..builder import INDEX
from ..tasks import Tasks
from .combiners import Combiner, log_add_exp
from .function import KernelFunction
from .schedule import Schedule


@dataclass(frozen=True, kw_only=True)
class Scan(Schedule):
    name = "scan"

    @classmethod
    def applies_to(cls, kernel: TensorOp) -> bool:
        return isinstance(kernel, ScanOp)

    @classmethod
    def select(cls, kernel: TensorOp, target: Target, width: int | None) -> tuple[Self, str]:
        return cls(), "each element needs the one before, so a task is a row"

    def tasks(self, kernel: TensorOp, target: Target) -> Tasks:
        return Tasks((count_points(kernel.axes[:-1]),), kernel.extents[-1] * target.machine.latency)

    def emit(self, f: KernelFunction) -> None:
        scan = f.kernel
        assert isinstance(scan, ScanOp)
        b, (*rows, along), length = f.b, scan.axes, scan.extents[-1]
        is_logarithmic, type = scan.mode.data == "logsumexp", scan.yielded[0].type
        combiner = Combiner.of("max" if is_logarithmic else scan.mode.data, type)
        combine = partial(log_add_exp, b) if is_logarithmic else partial(b.apply, combiner.op)
        with f.each_task() as (row,):

            def step(k: Expr, so_far: Sequence[SSAValue]) -> list[SSAValue]:
                total = combine(so_far[0], f.at(unflatten(row, rows) | {along: k})[scan.yielded[0]])
                b.store(total, f.output, flatten([row, k], [count_points(rows), length]))
                return [total]

            b.fold(length, [b.constant(combiner.identity, type)], step)


@dataclass(frozen=True, kw_only=True)
class Scatter(Schedule):
    name = "scatter"

    @classmethod
    def applies_to(cls, kernel: TensorOp) -> bool:
        return isinstance(kernel, ScatterOp) and kernel.mode.data != "distinct"

    @classmethod
    def select(cls, kernel: TensorOp, target: Target, width: int | None) -> tuple[Self, str]:
        return cls(), "of two updates to an element, the later must win"

    def tasks(self, kernel: TensorOp, target: Target) -> Tasks:
        return Tasks((), count_points(kernel.axes))

    def emit(self, f: KernelFunction) -> None:
        """Emits the updates in order. The output holds the base already."""
        scatter = f.kernel
        assert isinstance(scatter, ScatterOp)
        b, type = f.b, scatter.result.type
        with f.each_task(), ExitStack() as loops:
            point = [loops.enter_context(b.loop(extent)) for extent in scatter.extents]
            body = f.at(dict(zip(scatter.axes, point, strict=True)))
            position, value = (body[yielded] for yielded in scatter.yielded)
            offset = b.bind(b.apply(arith.IndexCastOp, position, result=INDEX), type.elements)
            if scatter.mode.data != "set":
                old = b.load(f.output, offset)
                old = b.compare("ne", old, 0) if type.dtype is DType.bool else old
                value = b.apply(Combiner.of(scatter.mode.data, value.type).op, old, value)
            b.store(value, f.output, offset)
