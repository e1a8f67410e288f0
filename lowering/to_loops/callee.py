"""A function that runs a range of a kernel's tasks, and how it is called.

@matmul_3(%begin, %end, indices..., inputs..., %out, sizes...)
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from xdsl.dialects import func
from xdsl.ir import SSAValue

from ...dialects import native
from ...dialects.index import Expr, Index, at_most
from .builder import LoopBuilder
from .tasks import THREADS, Tasks, with_threads


@dataclass(frozen=True)
class Callee:
    name: str
    tasks: Tasks
    sizes: Sequence[Expr]
    """The size expressions that its last parameters take."""
    stack_bytes: int
    """The stack bytes of its scratch buffers, including those of its own callees."""

    def split_for(self, threads: Index) -> Callee:
        """The same function, called so that it splits its work for so many threads."""
        grid = tuple(with_threads(extent, threads) for extent in self.tasks.grid)
        tasks = Tasks(grid, with_threads(self.tasks.cycles, threads))
        return replace(self, tasks=tasks, sizes=[with_threads(x, threads) for x in self.sizes])

    def call(
        self,
        b: LoopBuilder,
        buffers: Sequence[SSAValue],
        grain: int,
        indices: Sequence[Index] = (),
        threads: Index = THREADS,
    ) -> None:
        """Emits a call that runs all the tasks.

        If they are known to be too few to share, the thread pool is not asked.
        """
        count, per_chunk = self.tasks.count, self.tasks.per_chunk(grain)
        arguments = [*map(b.index, indices), *buffers, *map(b.index, self.sizes)]
        b.callee_stack_bytes = max(b.callee_stack_bytes, self.stack_bytes)
        if at_most(count, per_chunk):
            b.emit(func.CallOp(self.name, [b.index(0), b.index(count), *arguments], []))
        else:
            split = b.index(count), b.index(per_chunk), b.index(threads)
            b.emit(native.ParallelOp(self.name, split, arguments))
