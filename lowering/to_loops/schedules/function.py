"""The function that a schedule fills in, and the module that it belongs to."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from xdsl.dialects import func
from xdsl.ir import Attribute

from ....dialects.index import Shape
from ....dialects.kernel import KernelOp
from ...target.cpu import Target
from ..builder import INDEX, LoopBuilder, buffer_for
from ..callee import Callee
from ..tasks import Tasks
from .body import KernelScope
from .errors import ImpossibleSchedule

# A call has 4 MB of stack.
MOST_STACK_BYTES = 3 << 20


@dataclass(frozen=True, kw_only=True)
class KernelFunction(KernelScope):
    """A kernel, and the function that its schedule fills in."""

    name: str
    grid: Shape
    """The extents of the grid of tasks."""
    module: Functions

    def each_task(self) -> AbstractContextManager[Shape]:
        """The loop over this thread's tasks, which gives the position of each in the grid."""
        return self.b.tasks(self.grid)

    def task_groups(self, most: int) -> AbstractContextManager[Shape]:
        """Like `each_task`, but takes up to `most` neighbours at once, and gives their number."""
        return self.b.task_groups(self.grid, most)


@dataclass
class Functions:
    """The functions that are made for the kernels of one module."""

    target: Target
    sizes: Container[str]
    made: list[func.FuncOp] = field(default_factory=list)

    def begin(
        self,
        kernel: KernelOp,
        name: str,
        leading: Sequence[str],
        output: Attribute,
        tasks: Tasks | None = None,
    ) -> KernelFunction:
        """An empty function. It takes the `leading` indices, the kernel's inputs and an output."""
        inputs = kernel.inputs()
        parameters = [*((x, INDEX) for x in leading), *(("in", buffer_for(x)) for x in inputs)]
        b = LoopBuilder([*parameters, ("out", output)], on_request=self.sizes)
        b.location = kernel.location
        *buffers, out = b.entry.args[len(leading) :]
        named, grid = dict(zip(inputs, buffers, strict=True)), tasks.grid if tasks else ()
        return KernelFunction(kernel, b, named, out, self.target, name=name, grid=grid, module=self)

    def outline(
        self,
        kernel: KernelOp,
        name: str,
        tasks: Tasks,
        emit: Callable[..., None],
        indices: Shape = (),
        output: Attribute | None = None,
    ) -> Callee:
        """Makes a function for a range of tasks, which `emit(f, *indices)` fills in.

        `indices` has the extent of each further index that it takes.
        """
        leading, place = ["begin", "end", *["at"] * len(indices)], len(self.made)
        f = self.begin(kernel, name, leading, output or buffer_for(kernel.results[0]), tasks)
        emit(f, *map(f.b.bind, f.b.entry.args[2:], indices))
        if (stack_bytes := f.b.own_stack_bytes + f.b.callee_stack_bytes) > MOST_STACK_BYTES:
            raise ImpossibleSchedule(
                f"its blocks need {stack_bytes:,} bytes of stack, and there are "
                f"{MOST_STACK_BYTES:,}; make them smaller"
            )
        self.made.insert(place, f.b.function(name, [], private=True))
        return Callee(name, tasks, list(f.b.requested), stack_bytes)
