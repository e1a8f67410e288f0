"""Tasks within a task: where each step of a kernel needs the one before, threads share a step."""

from collections.abc import Callable

from xdsl.ir import SSAValue

from ....dialects.index import Expr, Index
from ...kernel.axes import count_points
from ..tasks import GRAIN_CYCLES, Tasks
from .function import KernelFunction


def run_nested(
    f: KernelFunction,
    name: str,
    tasks: Tasks,
    threads: Index,
    emit: Callable[..., None],
    *values: SSAValue,
) -> None:
    """Emits a call of `emit(f, task, *values)` for each task, in which idle threads may join.

    `emit` fills in a function of its own, and so gets copies of the `values`. There are no more
    tasks than the kernel has points.
    """

    def fill(inner: KernelFunction) -> None:
        entry = inner.b.entry
        copies = [entry.insert_arg(value.type, len(entry.args)) for value in values]
        with inner.b.tasks((Expr.of(tasks.count.constant or count_points(f.kernel.axes)),)) as at:
            emit(inner, *at, *copies)

    callee = f.module.outline(f.tensor, f"{f.name}.{name}", tasks, fill)
    operands = [*(f.buffers[x] for x in f.kernel.inputs()), f.output, *values]
    callee.call(f.b, operands, GRAIN_CYCLES, threads=threads)
