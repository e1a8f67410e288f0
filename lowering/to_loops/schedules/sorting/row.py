"""One row of a sort: its keys, its result, and the way to share work on it among threads."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from xdsl.ir import SSAValue

from .....dialects.index import Expr, Index, at_most, ceil_div, maximum, minimum
from .....dialects.kernel import SortOp
from ....kernel.axes import count_points, unflatten
from ...builder import Lanes, LoopBuilder
from ...tasks import GRAIN_CYCLES, TASKS_PER_THREAD, THREADS, Tasks, tasks_wanted
from ..function import KernelFunction
from ..nested import run_nested

# A row is shared among threads in up to so many parts, each of at least so many elements.
MOST_PARTS, SHORTEST_PART = 64, 4096


def has_twin(sort: SortOp) -> bool:
    """Whether the sort gives each row twice, along a first axis on which no key depends.

    That is how a lowering gives a radix sort the room to move its items back and forth.
    """
    return len(sort.axes) > 1 and sort.extents[0] == 2 and not sort.axes[0].uses


def row_axes(sort: SortOp) -> tuple[SSAValue, ...]:
    return sort.axes[has_twin(sort) : -1]


def parts_of_a_row(sort: SortOp) -> Expr:
    """Into how many parts a row is cut, so that no thread idles. No result depends on it."""
    wanted = ceil_div(tasks_wanted(TASKS_PER_THREAD), maximum(count_points(row_axes(sort)), 1))
    if at_most(sort.extents[-1], 2 * SHORTEST_PART - 1):
        return Expr.of(1)
    return maximum(minimum(minimum(wanted, sort.extents[-1] // SHORTEST_PART), MOST_PARTS), 1)


@dataclass(frozen=True)
class Row:
    f: KernelFunction
    sort: SortOp
    number: Expr

    @property
    def b(self) -> LoopBuilder:
        return self.f.b

    @property
    def length(self) -> Expr:
        return self.sort.extents[-1]

    def key(self, position: Expr, lanes: Lanes | None = None) -> SSAValue:
        point = unflatten(self.number, row_axes(self.sort)) | {self.sort.axes[-1]: position}
        return self.f.at(point, lanes)[self.sort.yielded[0]]

    def offset(self, at: Index, twin: Index = 0) -> Expr:
        """Where an item of the result is stored. `twin` is 1 for the second copy of the row."""
        return (count_points(row_axes(self.sort)) * twin + self.number) * self.length + at

    def in_tasks(
        self, name: str, count: Expr, emit: Callable[..., None], *values: SSAValue
    ) -> None:
        """Runs `emit(row, task, *values)` for `count` tasks, in which idle threads may join."""

        def fill(f: KernelFunction, task: Expr, number: SSAValue, *values: SSAValue) -> None:
            row = replace(self, f=f, number=f.b.bind(number, count_points(row_axes(self.sort))))
            emit(row, task, *values)

        tasks = Tasks((count,), Expr.of(GRAIN_CYCLES))
        threads = minimum(THREADS, parts_of_a_row(self.sort))
        run_nested(self.f, name, tasks, threads, fill, self.b.index(self.number), *values)

    def if_at_most(self, a: Index, b: Index) -> Iterator[None]:
        """Emits the body of the `for` statement under `a <= b`, unless that never holds."""
        if not at_most(b + 1, a):
            with self.b.when(self.b.compare("sle", self.b.index(a), self.b.index(b))):
                yield
