"""Registers a schedule of your own: a matrix that is read transposed is taken in squares."""

from dataclasses import dataclass
from typing import Self

import torch

import stepwell
from stepwell.passes import (
    Axes,
    KernelFunction,
    Schedule,
    Target,
    Tasks,
    ceil_div,
    kernel,
    minimum,
    register_schedule,
)


@register_schedule
@dataclass(frozen=True, kw_only=True)
class Squares(Schedule):
    name = "squares"

    side: int

    @classmethod
    def applies_to(cls, op: kernel.TensorOp) -> bool:
        is_matrix = isinstance(op, kernel.MapOp) and len(op.axes) == 2
        return is_matrix and not op.reductions and op.product is None

    @classmethod
    def select(
        cls, op: kernel.TensorOp, target: Target, width: int | None
    ) -> tuple[Self, str] | None:
        axes = Axes()
        if not any(axes.offset(load).stride(axes[op.axes[0]]) == 1 for load in op.loads()):
            return None
        return cls(side=4 * target.lanes()), "a square uses all of each cache line that it reads"

    def tasks(self, op: kernel.TensorOp, target: Target) -> Tasks:
        return Tasks(tuple(ceil_div(extent, self.side) for extent in op.extents), self.side**2)

    def emit(self, f: KernelFunction) -> None:
        (i, j), (rows, columns), side = f.kernel.axes, f.kernel.extents, self.side
        with f.each_task() as (y, x), f.b.loop(minimum(rows - y * side, side)) as row:
            for lanes in f.b.vectors(minimum(columns - x * side, side), f.target.lanes()):
                f.at({i: y * side + row, j: x * side + lanes.position}, lanes).store_result()


def model(x: torch.Tensor) -> torch.Tensor:
    return x.T.contiguous() * 2


x = torch.randn(300, 500)
f = stepwell.compile(model, x, dynamic_shapes=[{0: "rows"}])
print(f.stages["select-schedules"], *f.remarks, f.verify(x), sep="\n")
