"""How a kernel's work is split into tasks, which threads take in any order.

The split may depend on the number of threads of each call, so that one build serves any machine.
Few threads get large tasks, which make better use of the caches.
"""

from dataclasses import dataclass

from ...dialects.index import Expr, Index, Shape, at_most, ceil_div, maximum, minimum, product, size

# Kernels get the number of threads like a dynamic size. The pool has no more than MOST_THREADS.
THREADS_NAME, MOST_THREADS = "%threads", 256
THREADS = size(THREADS_NAME)
# Handing work to another core costs some hundreds of cycles, so it is dealt out in larger chunks.
GRAIN_CYCLES = 8000
# With so many tasks each, threads are idle for at most a fifth of the time.
TASKS_PER_THREAD = 4


@dataclass(frozen=True)
class Tasks:
    grid: Shape
    cycles: Index
    """The rough cost of one task."""

    @property
    def count(self) -> Expr:
        return product(self.grid)

    def per_chunk(self, grain: int) -> Expr:
        """The fewest tasks that take `grain` cycles."""
        return ceil_div(grain, maximum(self.cycles, 1))

    def chunks(self, grain: int) -> Expr:
        """How many threads can each get `grain` cycles of work."""
        return maximum(self.count // self.per_chunk(grain), 1)


def tasks_wanted(per_thread: int, threads: Index = THREADS) -> Expr:
    """How many tasks keep the threads busy. One thread needs no split."""
    return maximum((threads - 1) * per_thread, 1)


def task_size(units: Index, most: Index, per_thread: int) -> Expr:
    """How many of a kernel's `units` of work make one task: `most`, unless threads would idle."""
    if at_most(most, 1) or at_most(most * tasks_wanted(per_thread, MOST_THREADS), units):
        return maximum(most, 1)
    return maximum(minimum(Expr.of(units) // tasks_wanted(per_thread), most), 1)


def scaled(count: Index, cycles: float) -> Expr:
    """The cycles for `count` steps of `cycles` each, which may be a fraction."""
    return ceil_div(count * round(4 * cycles), 4)


def with_threads(expr: Index, threads: Index) -> Expr:
    """`expr` with the given number of threads substituted for THREADS."""
    return Expr.of(expr).substitute(dict.fromkeys(THREADS.variables, Expr.of(threads)))
