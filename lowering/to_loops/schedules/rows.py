"""The schedules for element-wise kernels, reductions and scatters to distinct positions."""

from dataclasses import dataclass
from functools import reduce
from typing import Self

from xdsl.ir import SSAValue

from ....dialects.index import Expr, at_most, ceil_div, maximum, minimum
from ....dialects.kernel import KernelOp, LoadOp, LoopOp, MapOp, ScatterOp, TensorOp
from ...kernel.axes import (
    Axes,
    axes_behind,
    count_points,
    proper_axes,
    row_axes,
    unflatten,
    usual_steps,
)
from ...target.cpu import Target
from ..tasks import Tasks
from .body import VECTORS_IN_FLIGHT, Body, split_for_vectors
from .errors import require
from .function import KernelFunction
from .pieces import (
    Vectors,
    branches_to_parts,
    period_of,
    pieces_of,
    vectors_in_periods,
    vectors_in_pieces,
)
from .schedule import Schedule
from .tiles import block_length

# Enough elements to make a task's own arithmetic negligible, and few enough to share a long row.
BLOCK = 2048
# Up to this length, gathering from many rows beats a masked load and a sum across its lanes.
SHORT = 4


@dataclass(frozen=True, kw_only=True)
class _Rows(Schedule):
    """The base of the schedules that work on rows.

    A row is a point of the axes that the reductions vary along, or one element if there are none.
    """

    @classmethod
    def applies_to(cls, kernel: TensorOp) -> bool:
        is_distinct = isinstance(kernel, ScatterOp) and kernel.mode.data == "distinct"
        return (is_distinct or isinstance(kernel, MapOp)) and kernel.product is None


@dataclass(frozen=True, kw_only=True)
class AlongRows(_Rows):
    """The schedule in which a task reduces one row and writes it, as in a last-axis softmax."""

    name = "along_rows"

    @classmethod
    def select(cls, kernel: TensorOp, target: Target, width: int | None) -> tuple[Self, str] | None:
        rows, _ = _axes_of(kernel)
        if _are_short(kernel, rows) or _neighbouring_rows_are_adjacent(kernel, rows):
            return None
        return cls(), "its reductions read contiguous rows that can fill vectors"

    def tasks(self, kernel: TensorOp, target: Target) -> Tasks:
        rows, rest = _axes_of(kernel)
        return Tasks((count_points(rows),), ceil_div(_ops_per_row(kernel, rest), target.lanes()))

    def emit(self, f: KernelFunction) -> None:
        b, kernel, (rows, rest) = f.b, f.kernel, _axes_of(f.kernel)
        outer, inner = split_for_vectors(kernel, rest)
        with f.each_task() as (row,):
            body = _reduce(f.at(unflatten(row, rows)), kernel)
            if not rest:
                body.store_result()
                return
            with b.loop(count_points(outer)) as i:
                for lanes in b.vectors(count_points(inner), f.target.lanes(), f.group):
                    point = unflatten(i, outer) | unflatten(lanes.position, inner)
                    body.at(point, lanes).store_result()


@dataclass(frozen=True, kw_only=True)
class AcrossRows(_Rows):
    """The schedule for element-wise kernels and column sums: a lane is a row, a task a block."""

    name = "across_rows"

    block: int
    """The number of rows in a task."""

    @classmethod
    def select(cls, kernel: TensorOp, target: Target, width: int | None) -> tuple[Self, str]:
        if not kernel.reductions:
            return cls(block=BLOCK), "it is element-wise"
        is_short = _are_short(kernel, _axes_of(kernel)[0])
        why = "too short for a vector" if is_short else "contiguous from row to row"
        return cls(block=VECTORS_IN_FLIGHT * target.lanes()), f"its reductions are {why}"

    def check(self, kernel: TensorOp, target: Target) -> None:
        lanes = target.lanes()
        require(self.block % lanes == 0, f"block must be a multiple of {lanes}, a vector's lanes")

    def tasks(self, kernel: TensorOp, target: Target) -> Tasks:
        outer, inner, rest = self._split(kernel)
        length = count_points(inner)
        cycles = ceil_div(minimum(length, self.block) * _ops_per_row(kernel, rest), target.lanes())
        return Tasks((count_points(outer), ceil_div(length, self.block)), cycles)

    def emit(self, f: KernelFunction) -> None:
        b, kernel, (outer, inner, rest) = f.b, f.kernel, self._split(f.tensor)
        pieces = pieces_of(kernel, inner)
        with f.each_task() as (i, block):
            row = unflatten(i, outer)
            for point in branches_to_parts(f, row) if len(pieces) == 1 else [row]:
                if len(pieces) > 1:
                    vectors = vectors_in_pieces(f, pieces, block, self.block)
                elif period := period_of(f, inner):
                    vectors = vectors_in_periods(f, count_points(inner), period, block, self.block)
                else:
                    vectors = self._vectors(f, count_points(inner), block)
                for position, lanes in vectors:
                    body = _reduce(f.at(point | unflatten(position, inner), lanes), kernel)
                    with b.loop(count_points(rest), "j") as j:
                        body.at(unflatten(j, rest)).store_result()

    def _vectors(self, f: KernelFunction, length: Expr, block: Expr) -> Vectors:
        width, group = f.target.lanes(), f.group
        if f.kernel.reductions:  # a short row is still taken at once
            group = VECTORS_IN_FLIGHT // (2 if at_most(length + 1, self.block) else 1)
        for lanes in f.b.vectors(block_length(length, block, self.block, width), width, group):
            yield block * self.block + lanes.position, lanes

    @staticmethod
    def _split(kernel: TensorOp) -> tuple[list[SSAValue], list[SSAValue], list[SSAValue]]:
        """The rows' outer axes, those that the vectors run along, and the axes within a row."""
        rows, rest = _axes_of(kernel)
        return *split_for_vectors(kernel, rows), rest


def _axes_of(kernel: KernelOp) -> tuple[list[SSAValue], list[SSAValue]]:
    """The axes that number the rows, and the others."""
    rows = row_axes(kernel) if kernel.reductions else proper_axes(kernel)
    return rows, [axis for axis in proper_axes(kernel) if axis not in rows]


def _reduce(body: Body, kernel: KernelOp) -> Body:
    """Emit the reductions here, so that inner loops find them done."""
    for reduction in kernel.reductions:
        body.given(reduction.result, body[reduction.result])
    return body


def _are_short(kernel: KernelOp, rows: list[SSAValue]) -> bool:
    """Whether no reduction could fill a vector, as in a pooling window, while the rows might."""
    runs = (
        split_for_vectors(reduction, list(reduction.axes))[1] for reduction in kernel.reductions
    )
    longest = reduce(maximum, map(count_points, runs), Expr())
    return not kernel.reductions or (
        at_most(longest, SHORT) and not at_most(count_points(rows), longest)
    )


def _neighbouring_rows_are_adjacent(kernel: KernelOp, rows: list[SSAValue]) -> bool:
    """Whether more of the reductions' loads are contiguous from row to row than along a row."""
    axes, votes = Axes(), 0
    for reduction in kernel.reductions:
        along = proper_axes(reduction)[-1:]
        for load in (op for op in reduction.walk() if isinstance(op, LoadOp)):
            if axes_behind(load.result).issuperset([*rows[-1:], *along]):  # or either way suits it
                offset = axes.offset(load)
                votes += sum(offset.stride(axes[axis]) == 1 for axis in rows[-1:])
                votes -= sum(offset.stride(axes[axis]) == 1 for axis in along)
    return votes > 0


def ops_in(loop: LoopOp) -> int:
    """The rough number of instructions in a body, without those of its inner loops."""
    return sum(20 if op.dialect_name() in ("math", "native") else 1 for op in loop.block.ops)


def _ops_per_row(kernel: KernelOp, rest: list[SSAValue]) -> Expr:
    reduced = (usual_steps(reduction) * ops_in(reduction) for reduction in kernel.reductions)
    return sum(reduced, count_points(rest) * ops_in(kernel))
