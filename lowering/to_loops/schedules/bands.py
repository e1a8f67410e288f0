"""The schedule for kernel.bands: a task is one band, and runs each map by that map's schedule.

If there are too few bands for the threads, idle threads join in the maps within a band.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Self

from ....dialects.index import Expr, ceil_div, maximum, minimum, product
from ....dialects.kernel import BandsOp, IndexOp, MapOp, TensorOp
from ...kernel.kinds import kind_of
from ...target.cpu import Target
from ..tasks import TASKS_PER_THREAD, THREADS, Tasks, tasks_wanted, with_threads
from .function import KernelFunction
from .schedule import Schedule, schedule_of


@dataclass(frozen=True, kw_only=True)
class Bands(Schedule):
    name = "bands"
    quantises = True

    tasks_per_thread: int = TASKS_PER_THREAD

    @classmethod
    def applies_to(cls, kernel: TensorOp) -> bool:
        return isinstance(kernel, BandsOp)

    @classmethod
    def select(cls, kernel: TensorOp, target: Target, width: int | None) -> tuple[Self, str]:
        return cls(), "each band's tensors stay on one thread's stack"

    def tasks(self, kernel: TensorOp, target: Target) -> Tasks:
        inner = (schedule_of(step).tasks(step, target) for step in _steps_of(kernel))
        cycles = sum((with_threads(x.count * x.cycles, 1) for x in inner), Expr())
        return Tasks(kernel.extents, cycles)

    def parallelism(self, kernel: TensorOp, target: Target) -> Expr:
        inner = (schedule_of(step).parallelism(step, target) for step in _steps_of(kernel))
        fewest = with_threads(reduce(minimum, inner), self._threads_of_a_band(kernel))
        return super().parallelism(kernel, target) * (self._is_nested(kernel) * (fewest - 1) + 1)

    def emit(self, f: KernelFunction) -> None:
        b, kernel, steps = f.b, f.tensor, _steps_of(f.tensor)
        threads = self._is_nested(kernel) * (THREADS - 1) + 1
        buffers = dict(f.buffers)
        with f.each_task() as band:
            for number, step in enumerate(steps):
                output, type = f.output, step.result.type
                if step is not steps[-1]:
                    scratch = b.scratch(type.dtype.stored, type.buffer_length.evaluate({}), "band")
                    output = buffers[step.result] = b.as_parameter(scratch)
                schedule = schedule_of(step)
                callee = f.module.outline(
                    step,
                    f"{f.name}.{kind_of(step)}_{number}",
                    schedule.tasks(step, f.target),
                    partial(_emit_step, schedule, kernel, step is steps[-1]),
                    indices=kernel.extents,
                ).split_for(self._threads_of_a_band(kernel))
                with b.on_behalf_of(step):
                    operands = [*(buffers[x] for x in step.inputs()), output]
                    callee.call(b, operands, schedule.grain, band, threads)

    def _is_nested(self, kernel: TensorOp) -> Expr:
        """1 if there are too few bands for the threads, and otherwise 0."""
        missing = tasks_wanted(self.tasks_per_thread) - product(kernel.extents)
        return minimum(maximum(missing, 0), 1)

    def _threads_of_a_band(self, kernel: TensorOp) -> Expr:
        return self._is_nested(kernel) * ceil_div(THREADS, product(kernel.extents)) + 1


def _steps_of(kernel: TensorOp) -> Sequence[MapOp]:
    assert isinstance(kernel, BandsOp)
    return kernel.steps


def _emit_step(
    schedule: Schedule, bands: TensorOp, is_last: bool, f: KernelFunction, *band: Expr
) -> None:
    f = replace(f, band=dict(zip(bands.axes, band, strict=True)))
    if is_last:
        position = bands.yielded[0].owner
        assert isinstance(position, IndexOp)
        f = replace(f, start=f.b.let(position.index(f.band)[0], bands.result.type.elements))
    schedule.emit(f)
