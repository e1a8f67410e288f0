"""The schedule for kernel.bands: a task is one band, and runs each map by that map's schedule."""

from collections.abc import Callable
from dataclasses import replace

from ....dialects.kernel import BandsOp, IndexOp
from .body import KernelFunction


def schedule_bands(
    f: KernelFunction, kernel: BandsOp, schedule: Callable[[KernelFunction], object]
) -> None:
    b, buffers, (*inner, last) = f.b, dict(f.buffers), kernel.steps
    position = kernel.yielded[0].owner
    assert isinstance(position, IndexOp)
    with b.tasks(*kernel.extents, cycles=0) as at:
        f = replace(f, buffers=buffers, band=dict(zip(kernel.axes, at, strict=True)))
        for step in inner:
            type = step.result.type
            scratch = b.scratch(type.dtype.stored, type.elements.evaluate({}), "band")
            buffers[step.result] = b.as_parameter(scratch)
            with b.on_behalf_of(step):
                schedule(replace(f, kernel=step, output=buffers[step.result]))
        start = b.let(position.index(f.band)[0], kernel.result.type.elements)
        schedule(replace(f, kernel=last, part_of=(start, kernel.result.type.shape)))
