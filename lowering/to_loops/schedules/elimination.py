"""The schedule for Gaussian elimination. A matrix is a task, and idle threads join in a large one.

    for each panel of columns:
        factorise it, one column at a time
        for each strip of columns to its right, as tasks:
            exchange its rows, and solve for those that cross the panel's diagonal
            subtract their multiples from the rows below, a register tile at a time

A triangular system is the second step alone. Nearly all the work is in the tiles.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

from xdsl.dialects import arith
from xdsl.dialects import math as ops
from xdsl.dialects.builtin import f64, i64
from xdsl.ir import SSAValue

from ....dialects.index import Expr, Index, at_most, ceil_div, maximum, minimum
from ....dialects.kernel import EliminateOp, TensorOp
from ....dialects.tensor import DType
from ...kernel.axes import count_points, unflatten
from ...target.cpu import Target
from ..builder import INDEX, Lanes, LoopBuilder
from ..tasks import THREADS, Tasks
from .function import KernelFunction
from .nested import run_nested
from .schedule import Schedule

# The width of a panel, a strip and a tile. A tile's sums take three quarters of the registers.
VECTORS = 4
PER_LINE = 8


@dataclass(frozen=True, kw_only=True)
class Elimination(Schedule):
    name = "elimination"

    @classmethod
    def applies_to(cls, kernel: TensorOp) -> bool:
        return isinstance(kernel, EliminateOp)

    @classmethod
    def select(cls, kernel: TensorOp, target: Target, width: int | None) -> tuple[Self, str]:
        return cls(), "panels of columns leave most of the work to register tiles"

    def tasks(self, kernel: TensorOp, target: Target) -> Tasks:
        rows, columns = kernel.extents[-2:]
        cycles = rows * rows * ceil_div(columns, 2 * target.lanes(DType.f64)) + rows * 50
        return Tasks((count_points(kernel.axes[:-2]),), cycles)

    def parallelism(self, kernel: TensorOp, target: Target) -> Expr:
        rows, columns = kernel.extents[-2:]
        width = VECTORS * target.lanes(DType.f64)
        strips = ceil_div(columns - (rows if _is_triangular(kernel) else width), width)
        shared = maximum(strips, 1) if _threads(kernel, target) != 1 else 1
        return super().parallelism(kernel, target) * shared

    def emit(self, f: KernelFunction) -> None:
        with f.each_task() as (number,):
            matrix = _Matrix(f, number)
            matrix.fill()
            if matrix.is_triangular:
                matrix.in_strips(matrix.rows, Expr(), matrix.rows)
            else:
                matrix.factorise()


def _is_triangular(kernel: TensorOp) -> bool:
    return isinstance(kernel, EliminateOp) and kernel.mode.data in ("lower", "upper")


def _threads(kernel: TensorOp, target: Target) -> Expr:
    """How many threads may share the strips of one matrix.

    A factorisation that fits in one core's cache stays there: to move its strips between cores,
    again for each panel, can take longer than their arithmetic.
    """
    if _is_triangular(kernel):
        return THREADS
    rows, columns = kernel.extents[-2:]
    overflows = minimum(rows * columns * f64.size // target.machine.l2_share, 1)
    return overflows * (THREADS - 1) + 1


@dataclass(frozen=True)
class _Matrix:
    """One matrix of the result, which is worked on in place."""

    f: KernelFunction
    number: Expr

    @property
    def b(self) -> LoopBuilder:
        return self.f.b

    @property
    def mode(self) -> str:
        assert isinstance(self.f.kernel, EliminateOp)
        return self.f.kernel.mode.data

    @property
    def rows(self) -> Expr:
        return self.f.kernel.extents[-2] - (self.mode == "pivoted")

    @property
    def columns(self) -> Expr:
        return self.f.kernel.extents[-1]

    @property
    def is_triangular(self) -> bool:
        return _is_triangular(self.f.tensor)

    @property
    def changed_columns(self) -> Expr:
        return self.columns - self.rows if self.is_triangular else self.columns

    @property
    def width(self) -> int:
        """The columns of a strip: fewer than a tile can have, if there are no more."""
        width = VECTORS * self.f.target.lanes(DType.f64)
        while width > 2 and at_most(self.changed_columns, width // 2):
            width //= 2
        return width

    def fill(self) -> None:
        b, kernel = self.b, self.f.tensor
        *batch, row_axis, column_axis = kernel.axes
        with b.loop(kernel.extents[-2], "row") as row:
            for lanes in b.vectors(self.columns, self.f.target.lanes(DType.f64)):
                point = unflatten(self.number, batch) | {row_axis: row, column_axis: lanes.position}
                self.f.at(point, lanes).store_result()

    def factorise(self) -> None:
        b, steps = self.b, minimum(self.rows, self.columns)
        with b.loop(ceil_div(steps, self.width), "panel") as panel:
            first = panel * self.width
            end = b.let(minimum(first + self.width, steps), steps + 1)
            for lanes in self._strip(first):
                with b.loop(end - first, "column") as column:
                    self._eliminate(first + column, end, lanes)
            if not at_most(self.columns, self.width):
                self.in_strips(first + self.width, first, end)
                if self.mode == "pivoted":
                    with b.loop(panel, "strip") as strip:
                        self._exchange(first, end, b.lanes(strip * self.width, *[self.width] * 2))

    def in_strips(self, left: Expr, first: Expr, end: Expr) -> None:
        """Applies the steps from `first` to `end` to all columns from `left` on."""
        if self.mode == "symmetric":  # a strip's tiles need the multiples that other strips find
            self._in_strips("solve", left, first, end, solves=True, updates=False)
            self._in_strips("update", left, first, end, solves=False, updates=True)
        else:
            self._in_strips("strips", left, first, end, solves=True, updates=self.mode == "pivoted")

    def _in_strips(
        self, name: str, left: Expr, first: Expr, end: Expr, *, solves: bool, updates: bool
    ) -> None:
        def emit(f: KernelFunction, strip: Expr, *values: SSAValue) -> None:
            extents = count_points(f.kernel.axes[:-2]), *[self.columns + 1] * 3
            number, left, first, end = map(f.b.bind, values, extents)
            matrix, start = replace(self, f=f, number=number), left + strip * self.width
            for lanes in matrix._strip(start):
                if solves:
                    matrix._solve(first, end, lanes)
                if updates:
                    last = start + self.width if self.mode == "symmetric" else self.rows
                    matrix._tiles(end, minimum(last, self.rows), lanes, first, end)

        height = self.rows - first if updates else end - first
        strips = ceil_div(maximum(self.columns - left, 0), self.width)
        tasks = Tasks((strips,), (end - first) * height * VECTORS)
        values = map(self.b.index, (self.number, left, first, end))
        run_nested(self.f, name, tasks, _threads(self.f.tensor, self.f.target), emit, *values)

    # A panel

    def _eliminate(self, k: Expr, end: Expr, lanes: Lanes) -> None:
        """Step k within its panel. The multiples take the place of what they cancel."""
        b = self.b
        if self.mode == "pivoted":
            pivot = b.apply(arith.IndexCastOp, self._largest(k), result=i64)
            self._store(b.apply(arith.SIToFPOp, pivot, result=f64), self.rows, k)
            self._exchange(k, k + 1, lanes)
        lead, top = self._load(k, k), self._load(k, lanes)
        divisor = b.select(b.compare("oeq", lead, 0), 1, lead)
        columns = b.index(lanes.position)
        is_right, is_own = (b.compare(relation, columns, b.index(k)) for relation in ("sgt", "eq"))
        with b.loop((self.rows if self.mode == "pivoted" else end) - k - 1, "row") as n:
            row = k + 1 + n
            cancelled = self._load(row, k) if self.mode == "pivoted" else self._load(k, row)
            old, multiple = self._load(row, lanes), b.div(cancelled, divisor)
            # Not fused, so that the multiple of a row is more often found to cancel exactly.
            new = b.select(is_right, b.sub(old, b.mul(multiple, top)), old)
            self._store(b.select(is_own, multiple, new), row, lanes)

    def _largest(self, k: Expr) -> SSAValue:
        """The first row from k on with the largest size in column k. NaN counts as the largest."""
        b = self.b

        def step(n: Expr, best: Sequence[SSAValue]) -> list[SSAValue]:
            size = b.apply(arith.BitcastOp, b.apply(ops.AbsFOp, self._load(k + n, k)), result=i64)
            is_larger = b.compare("sgt", size, best[0])
            return [b.select(is_larger, *x) for x in zip((size, b.index(k + n)), best, strict=True)]

        return b.fold(self.rows - k, [b.constant(0, i64), b.index(k)], step, "row")[1]

    def _exchange(self, first: Expr, end: Expr, lanes: Lanes) -> None:
        b = self.b
        with b.loop(end - first, "step") as n:
            pivot = b.apply(arith.FPToSIOp, self._load(self.rows, first + n), result=i64)
            rows = first + n, b.bind(b.apply(arith.IndexCastOp, pivot, result=INDEX), self.rows)
            values = [self._load(row, lanes) for row in rows]
            for value, row in zip(values, reversed(rows), strict=True):
                self._store(value, row, lanes)

    # A strip

    def _strip(self, start: Expr) -> Iterator[Lanes]:
        """Emits the body of the `for` statement for a whole strip, and for a masked last one."""
        b, left = self.b, self.columns - start
        if not at_most(self.changed_columns, self.width - 1):
            with b.when(b.compare("sge", b.index(left), self.width)):
                yield b.lanes(start, self.width, self.width)
        if self.changed_columns % self.width != 0:
            with b.when(b.compare("slt", b.index(left), self.width)):
                yield b.lanes(start, self.width, left)

    def _solve(self, first: Expr, end: Expr, lanes: Lanes) -> None:
        b = self.b
        if self.mode == "pivoted":
            self._exchange(first, end, lanes)
        self._tiles(first, end, lanes, first, None)
        if self.mode == "symmetric":  # column k of L is row k of U, over its pivot
            with b.loop(end - first, "step") as n:
                k = first + n
                multiples = b.div(self._load(k, lanes), self._load(k, k))
                b.store(multiples, self.f.output, self._offset(lanes.position, k), lanes)

    def _tiles(self, top: Expr, bottom: Expr, lanes: Lanes, first: Expr, end: Expr | None) -> None:
        """Subtracts multiples of the rows from `first` to `end`, from those from `top` to `bottom`.

        Without an `end`, each row takes all that come before it, which solves a triangular system.
        """
        b, height = self.b, self.f.target.vector_registers * 3 // 4 // VECTORS
        tiles, rest = divmod(b.let(maximum(bottom - top, 0), self.rows + 1), height)
        with b.loop(tiles, "tile") as tile:
            self._tile(top + tile * height, height, lanes, first, end)
        with b.loop(rest, "row") as n:
            self._tile(top + tiles * height + n, 1, lanes, first, end)

    def _tile(self, top: Expr, height: int, lanes: Lanes, first: Expr, end: Expr | None) -> None:
        b, rows = self.b, [self._in_order(top + n) for n in range(height)]

        def less(total: SSAValue, row: Expr, k: Expr, solved: SSAValue) -> SSAValue:
            return b.fma(b.apply(arith.NegfOp, self._load(row, k)), solved, total)

        def step(n: Expr, sums: Sequence[SSAValue]) -> list[SSAValue]:
            solved = self._load(k := self._in_order(first + n), lanes)
            return [less(total, row, k, solved) for total, row in zip(sums, rows, strict=True)]

        if end is not None:  # the next tile's rows are too far apart for the CPU to foresee
            for row, column in product(rows, range(0, self.width, PER_LINE)):
                start = lanes.position - lanes.lane + column
                b.prefetch(self.f.output, self._offset(row + height, start))
        steps = (top if end is None else end) - first
        sums = list(b.fold(steps, [self._load(row, lanes) for row in rows], step))
        for n, row in enumerate(rows):
            if end is None:
                for k, solved in zip(rows[:n], sums, strict=False):
                    sums[n] = less(sums[n], row, k, solved)
                if self.is_triangular:
                    sums[n] = b.div(sums[n], self._load(row, row))
            self._store(sums[n], row, lanes)

    def _in_order(self, step: Expr) -> Expr:
        """The row that a step solves for."""
        return self.rows - 1 - step if self.mode == "upper" else step

    # Memory

    def _offset(self, row: Index, column: Expr) -> Expr:
        return (self.number * self.f.kernel.extents[-2] + row) * self.columns + column

    def _load(self, row: Expr, at: Expr | Lanes) -> SSAValue:
        column, lanes = (at.position, at) if isinstance(at, Lanes) else (at, None)
        return self.b.load(self.f.output, self._offset(row, column), lanes)

    def _store(self, value: SSAValue, row: Expr, at: Expr | Lanes) -> None:
        column, lanes = (at.position, at) if isinstance(at, Lanes) else (at, None)
        self.b.store(value, self.f.output, self._offset(row, column), lanes)
