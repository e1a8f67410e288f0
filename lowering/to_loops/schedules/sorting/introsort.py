"""Sorts a row's positions in place, by comparing their keys.

An introsort is quicksort, with insertion sort for short ranges, and heapsort where the pivots
keep being bad. PyTorch's `sort` and `topk` leave equal values as GNU's C++ library does.
So the pivots, the thresholds and the heap's moves are chosen as they are there.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from xdsl.dialects import arith
from xdsl.dialects.builtin import i64
from xdsl.ir import SSAValue

from .....dialects.index import Expr, Index, maximum, minimum
from ...builder import INDEX, Cell
from .row import Row, parts_of_a_row

LONGEST_INSERTION_SORT, LONGEST_INSERTION_SELECT = 16, 3
# If at most one element in this many is wanted, a heap of them is quicker than partitioning.
HEAP_SELECTS_ONE_IN = 64
# From this length on, PyTorch gives a row of integers to a radix sort, which is stable.
SHORTEST_STABLE_ROW = 32768
# Two levels of pivots for each bit of the length.
DEEPEST = 128
# Threads share the ranges that so many levels of pivots leave. They differ widely in length.
SHARED_LEVELS = 8
RANGES = 1 << SHARED_LEVELS


class Introsort:
    """The items of one row. They are positions, and compare by the keys at them."""

    def __init__(self, row: Row) -> None:
        self.row, self.b, self.length, self.mode = row, row.b, row.length, row.sort.mode.data

    def __getitem__(self, at: Index) -> Expr:
        item = self.b.load(self.row.f.output, self.row.offset(at))
        return self.b.bind(self.b.apply(arith.IndexCastOp, item, result=INDEX), self.length)

    def __setitem__(self, at: Index, item: Expr) -> None:
        stored = self.b.apply(arith.IndexCastOp, self.b.index(item), result=i64)
        self.b.store(stored, self.row.f.output, self.row.offset(at))

    def put_first(self, count: Expr) -> None:
        if self.mode == "nth":
            return self.select_as_kthvalue(count - 1)
        if self.mode == "stable_nth":
            return self.select(count - 1)
        for _ in self.row.if_at_most(count * HEAP_SELECTS_ONE_IN, self.length):
            self.sort_heap(0, self.heap_of_least(0, count, self.length))
        for _ in self.row.if_at_most(self.length + 1, count * HEAP_SELECTS_ONE_IN):
            self.select(count - 1)
            if self.mode != "unordered":
                self.sort(count - 1)

    def sort(self, count: Expr) -> None:
        self.sort_range(Expr(), count, self._depth_limit(count))

    def sort_on_all_threads(self) -> None:
        """Makes the moves of `sort`, but takes the first pivots level by level, as tasks.

        Range n of a level lies between the cuts n * stride and (n + 1) * stride.
        """
        b, row = self.b, self.row
        cuts = b.as_parameter(b.scratch(INDEX, RANGES + 1, "cuts"))
        b.store(b.index(0), cuts, 0)
        b.store(b.index(self.length), cuts, RANGES)
        levels = minimum(parts_of_a_row(row.sort) - 1, 1) * SHARED_LEVELS
        stride = Cell(b, "stride", RANGES, RANGES)
        with b.loop(levels, "level"):
            step = stride.get()
            row.in_tasks(
                "partition", Expr.of(RANGES) // step, _partition_range, cuts, b.index(step)
            )
            stride.set(step // 2)
        step, depth = stride.get(), self._depth_limit(self.length) - levels
        row.in_tasks(
            "finish", Expr.of(RANGES) // step, _finish_range, cuts, *map(b.index, (step, depth))
        )

    def sort_range(self, start: Expr, stop: Expr, levels: Expr) -> None:
        b, waiting = self.b, Cell(self.b, "waiting", 0, DEEPEST)
        stack = b.scratch(INDEX, 3 * DEEPEST, "ranges")

        def push(*words: Index) -> None:
            top = waiting.get()
            for slot, word in enumerate(words):
                b.store(b.index(word), stack, top * 3 + slot)
            waiting.set(top + 1)

        push(start, stop, levels)
        with b.as_long_as(lambda: self._below(0, waiting.get())):
            waiting.set(top := waiting.get() - 1)
            first, end, limit = (
                b.bind(b.load(stack, top * 3 + slot), self.length + DEEPEST) for slot in range(3)
            )
            last, depth = self._cell("last", end), Cell(b, "depth", limit, DEEPEST)
            with self._splitting(
                self._cell("first", first), last, depth, LONGEST_INSERTION_SORT
            ) as cut:
                push(cut, last.get(), depth.get())
                last.set(cut)
            end = last.get()
            for _ in self.row.if_at_most(first + LONGEST_INSERTION_SORT + 1, end):
                self.sort_heap(first, self._make_heap(first, end - first))
            self._insertion_sort(first, end)

    def select(self, nth: Expr) -> None:
        """Put the n-th least item in its place, with none greater before it."""
        first, last = self._cell("first", 0), self._cell("last", self.length)
        depth = Cell(self.b, "depth", self._depth_limit(self.length), DEEPEST)
        with self._splitting(first, last, depth, LONGEST_INSERTION_SELECT) as cut:
            is_left = self._below(nth, cut)
            first.set(self._either(is_left, first.get(), cut))
            last.set(self._either(is_left, cut, last.get()))
        start, end = first.get(), last.get()
        for _ in self.row.if_at_most(start + LONGEST_INSERTION_SELECT + 1, end):
            self.heap_of_least(start, nth + 1 - start, end)
            self._swap(start, nth)
        for _ in self.row.if_at_most(end, start + LONGEST_INSERTION_SELECT):
            self._insertion_sort(start, end)

    def select_as_kthvalue(self, nth: Expr) -> None:
        """Like `select`, with Sedgewick's partition: PyTorch's `kthvalue` breaks ties by that."""
        b, first, last = self.b, self._cell("first", 0), self._cell("last", self.length)
        with b.as_long_as(lambda: self._below(first.get() + 2, last.get())):
            left, right = first.get(), last.get() - 1
            self._swap((left + right) // 2, left + 1)
            for pair in ((left + 1, right), (left, right), (left + 1, left)):
                self._put_in_order(*pair)
            low, high = self._exchange_around(self[left], left + 2, right - 1, meeting=1)
            self._swap(left, high)
            first.set(self._either(self._below(nth, high), left, low))
            last.set(self._either(self._below(high, nth), right + 1, high))
        for _ in self.row.if_at_most(first.get() + 2, last.get()):
            self._put_in_order(first.get(), first.get() + 1)

    # Quicksort

    def _depth_limit(self, count: Expr) -> Expr:
        rest, depth = self._cell("rest", count), Cell(self.b, "limit", 0, DEEPEST)
        with self.b.as_long_as(lambda: self._below(1, rest.get())):
            rest.set(rest.get() // 2)
            depth.set(depth.get() + 2)
        return depth.get()

    @contextmanager
    def _splitting(self, first: Cell, last: Cell, depth: Cell, short: int) -> Iterator[Expr]:
        """A loop that partitions the range while it is long. The body narrows it to one side."""

        def goes_on() -> SSAValue:
            is_long = self._below(first.get() + short, last.get())
            return self._both(is_long, self._below(0, depth.get()))

        with self.b.as_long_as(goes_on):
            depth.set(depth.get() - 1)
            yield self.partition(first.get(), last.get())

    def partition(self, first: Expr, end: Expr) -> Expr:
        self._swap(first, self._median(first + 1, (first + end) // 2, end - 1))
        return self._exchange_around(self[first], first + 1, end - 1, meeting=0)[0]

    def _exchange_around(
        self, pivot: Expr, left: Expr, right: Expr, meeting: int
    ) -> tuple[Expr, Expr]:
        """Partitions around `pivot`, from both ends until they meet, or with `meeting`, cross."""
        b, low, high = self.b, self._cell("low", left), self._cell("high", right)

        def find_a_pair() -> SSAValue:
            # No bounds are needed: the median's two neighbours stop both searches.
            with b.as_long_as(lambda: self._less(self[low.get()], pivot)):
                low.set(low.get() + 1)
            with b.as_long_as(lambda: self._less(pivot, self[high.get()])):
                high.set(high.get() - 1)
            return self._below(low.get(), high.get() + meeting)

        with b.as_long_as(find_a_pair):
            self._swap(low.get(), high.get())
            low.set(low.get() + 1)
            high.set(high.get() - 1)
        return low.get(), high.get()

    def _median(self, left: Expr, middle: Expr, right: Expr) -> Expr:
        is_rising = self._less(self[left], self[middle])
        lesser, greater = (
            self._either(is_rising, left, middle),
            self._either(is_rising, middle, left),
        )
        of_the_others = self._either(self._less(self[lesser], self[right]), right, lesser)
        return self._either(self._less(self[greater], self[right]), greater, of_the_others)

    def _insertion_sort(self, first: Expr, end: Expr) -> None:
        with self.b.loop(end - first) as n:
            item, hole = self[first + n], self._cell("hole", first + n)

            def moves() -> SSAValue:
                is_less = self._less(item, self[maximum(hole.get() - 1, first)])
                return self._both(self._below(first, hole.get()), is_less)

            with self.b.as_long_as(moves):
                self[hole.get()] = self[hole.get() - 1]
                hole.set(hole.get() - 1)
            self[hole.get()] = item

    # Heaps, with the greatest item first. Each function returns the heap's length.

    def heap_of_least(self, first: Index, count: Expr, end: Expr) -> Expr:
        self._make_heap(first, count)
        b, outside = self.b, first + count
        with b.loop(end - outside) as n, b.when(self._less(self[outside + n], self[first])):
            self._replace_greatest(first, count, outside + n)
        return count

    def sort_heap(self, first: Index, count: Expr) -> None:
        with self.b.loop(count - 1) as n:
            self._replace_greatest(first, count - 1 - n, first + count - 1 - n)

    def _make_heap(self, first: Index, count: Expr) -> Expr:
        with self.b.loop(count // 2) as n:
            parent = count // 2 - 1 - n
            self._sift(first, count, parent, self[first + parent])
        return count

    def _replace_greatest(self, first: Index, count: Expr, outside: Expr) -> None:
        item, self[outside] = self[outside], self[first]
        self._sift(first, count, 0, item)

    def _sift(self, first: Index, count: Expr, top: Index, item: Expr) -> None:
        """Move the hole at `top` down to a leaf, and then up to where `item` belongs."""
        hole = self._cell("hole", top)

        def fill_from(other: Expr) -> None:
            self[first + hole.get()] = self[first + other]
            hole.set(other)

        def parent() -> Expr:
            return maximum(hole.get() - 1, 0) // 2

        def rises() -> SSAValue:
            return self._both(
                self._below(top, hole.get()), self._less(self[first + parent()], item)
            )

        with self.b.as_long_as(lambda: self._below(hole.get() * 2 + 1, count)):
            left = hole.get() * 2 + 1
            right = minimum(left + 1, count - 1)
            fill_from(
                self._either(self._less(self[first + right], self[first + left]), left, right)
            )
        with self.b.as_long_as(rises):
            fill_from(parent())
        self[first + hole.get()] = item

    # Comparisons and moves

    def _less(self, *items: Expr) -> SSAValue:
        keys = [self.row.key(item) for item in items]
        is_less = self.b.compare("slt", *keys)
        if self.mode not in ("stable", "stable_if_long", "stable_nth"):
            return is_less
        is_earlier = self._below(*items)
        if self.mode == "stable_if_long":
            is_earlier = self._both(is_earlier, self._below(SHORTEST_STABLE_ROW - 1, self.length))
        return self.b.select(self.b.compare("eq", *keys), is_earlier, is_less)

    def _below(self, a: Index, b: Index) -> SSAValue:
        return self.b.compare("slt", self.b.index(a), self.b.index(b))

    def _both(self, a: SSAValue, b: SSAValue) -> SSAValue:
        return self.b.apply(arith.AndIOp, a, b)

    def _either(self, condition: SSAValue, if_true: Expr, if_false: Expr) -> Expr:
        chosen = self.b.select(condition, self.b.index(if_true), self.b.index(if_false))
        return self.b.bind(chosen, self.length + 1)

    def _put_in_order(self, a: Expr, b: Expr) -> None:
        with self.b.when(self._less(self[b], self[a])):
            self._swap(a, b)

    def _swap(self, a: Expr, b: Expr) -> None:
        self[a], self[b] = self[b], self[a]

    def _cell(self, name: str, initial: Index) -> Cell:
        return Cell(self.b, name, initial, self.length)


def _range(row: Row, n: Expr, cuts: SSAValue, stride: SSAValue) -> list[Expr]:
    b, step = row.b, row.b.bind(stride, RANGES + 1)
    return [b.bind(b.load(cuts, (n + side) * step), row.length + 1) for side in (0, 1)]


def _partition_range(row: Row, n: Expr, cuts: SSAValue, stride: SSAValue) -> None:
    """Sets the cut in the middle of a range. One that is too short for a pivot stays whole."""
    b, (first, end) = row.b, _range(row, n, cuts, stride)
    middle = (2 * n + 1) * (b.bind(stride, RANGES + 1) // 2)
    b.store(b.index(end), cuts, middle)
    for _ in row.if_at_most(first + LONGEST_INSERTION_SORT + 1, end):
        b.store(b.index(Introsort(row).partition(first, end)), cuts, middle)


def _finish_range(row: Row, n: Expr, cuts: SSAValue, stride: SSAValue, depth: SSAValue) -> None:
    first, end = _range(row, n, cuts, stride)
    Introsort(row).sort_range(first, end, row.b.bind(depth, DEEPEST))
