"""The schedule for sorts. Each row is a task, and idle threads join in the work on a long one.

Where the order of equal keys is their order in the input, long rows go by radix. Elsewhere only an
introsort leaves them as PyTorch does.
"""

from dataclasses import dataclass
from typing import Self

from .....dialects.index import Expr
from .....dialects.kernel import SortOp, TensorOp
from ....kernel.axes import count_points
from ....target.cpu import Target
from ...tasks import Tasks
from ..function import KernelFunction
from ..schedule import Schedule
from . import radix
from .introsort import SHORTEST_STABLE_ROW, Introsort
from .row import Row, has_twin, parts_of_a_row, row_axes

# From these lengths on, counting digits is quicker than comparing.
SHORTEST_RADIX_SORT, SHORTEST_RADIX_SELECT = 128, 64
CYCLES_PER_ELEMENT = 50


@dataclass(frozen=True, kw_only=True)
class Sort(Schedule):
    name = "sort"

    @classmethod
    def applies_to(cls, kernel: TensorOp) -> bool:
        return isinstance(kernel, SortOp)

    @classmethod
    def select(cls, kernel: TensorOp, target: Target, width: int | None) -> tuple[Self, str]:
        if shortest := _shortest_by_radix(_sort_of(kernel)):
            return cls(), f"ties keep their order, so a row of {shortest} or more goes by radix"
        return cls(), "an introsort of each row breaks ties as PyTorch does"

    def tasks(self, kernel: TensorOp, target: Target) -> Tasks:
        rows = count_points(row_axes(_sort_of(kernel)))
        return Tasks((rows,), kernel.extents[-1] * CYCLES_PER_ELEMENT)

    def parallelism(self, kernel: TensorOp, target: Target) -> Expr:
        sort = _sort_of(kernel)
        is_shared = sort.first is None or _shortest_by_radix(sort)
        return super().parallelism(kernel, target) * (parts_of_a_row(sort) if is_shared else 1)

    def emit(self, f: KernelFunction) -> None:
        sort = _sort_of(f.tensor)
        with f.each_task() as (number,):
            row = Row(f, sort, number)
            if (shortest := _shortest_by_radix(sort)) is None:
                _by_comparing(row)
                return
            for _ in row.if_at_most(row.length, shortest - 1):
                _by_comparing(row)
            for _ in row.if_at_most(shortest, row.length):
                if sort.first is None:
                    radix.sort(row)
                else:
                    radix.select(row, sort.first.data[0] - 1)


def _sort_of(kernel: TensorOp) -> SortOp:
    assert isinstance(kernel, SortOp)
    return kernel


def _shortest_by_radix(sort: SortOp) -> int | None:
    """The length from which rows go by radix, or None if none do."""
    if sort.first is not None:
        is_selection = sort.mode.data == "stable_nth" and not has_twin(sort)
        return SHORTEST_RADIX_SELECT if is_selection else None
    lengths = {"stable": SHORTEST_RADIX_SORT, "stable_if_long": SHORTEST_STABLE_ROW}
    return lengths.get(sort.mode.data) if has_twin(sort) else None


def _by_comparing(row: Row) -> None:
    b, items, first = row.b, Introsort(row), row.sort.first
    with b.loop(row.length) as i:
        items[i] = i
    if first is not None:
        for _ in row.if_at_most(1, first.data[0]):
            items.put_first(first.data[0])
    elif _shortest_by_radix(row.sort) == SHORTEST_RADIX_SORT or parts_of_a_row(row.sort) == 1:
        items.sort(row.length)
    else:
        items.sort_on_all_threads()
    if has_twin(row.sort):
        with b.loop(row.length) as i:
            b.store(b.load(row.f.output, row.offset(i)), row.f.output, row.offset(i, twin=1))
