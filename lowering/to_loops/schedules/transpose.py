"""The schedule for element-wise kernels that read a tensor across the rows that they write.

A gather would use one element of each cache line that it touches. So a task first turns a block of
that tensor over, a square of vectors at a time, and then computes its rows from the copy.

    for outer, row block, column block in tasks:
      for columns in squares, rows in vectors:
        turned[rows, columns] = transpose(x[columns, rows])
      for row, columns in vectors:
        out[row, columns] = f(turned[row, columns])
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from xdsl.ir import SSAValue

from ....dialects import index
from ....dialects.index import Expr, at_most, ceil_div, minimum, product
from ....dialects.kernel import LoadOp, TensorOp
from ...kernel.axes import Axes, Point, proper_axes
from ...target.cpu import Target
from ..builder import LONGEST_SHUFFLED_STRIDE
from ..tasks import Tasks
from .errors import require
from .function import KernelFunction
from .nest import Nest, extent_of
from .rows import AcrossRows, ops_in
from .schedule import Schedule
from .tiles import block_length

# A block of float32 fills half of the first-level cache, and each of its rows is four cache lines.
BLOCK = 64, 64
MOST_TURNED = 8


@dataclass(frozen=True)
class _Crossing:
    """The loop that is contiguous in the result, and the one that is in the `turned` loads."""

    nest: Nest
    rows: Expr
    columns: Expr
    turned: list[LoadOp]

    @staticmethod
    def of(kernel: TensorOp) -> _Crossing | None:
        if not AcrossRows.applies_to(kernel) or kernel.reductions:
            return None
        axes, last = Axes(), proper_axes(kernel)[-1:]
        if all(
            axes.offset(x).stride(axes[axis]) in (0, 1) for x in kernel.loads() for axis in last
        ):
            return None
        nest = Nest.of(kernel)
        if len(nest.loops) < 2 or nest.result_offset.stride(columns := nest.loops[-1]) != 1:
            return None
        crossing: dict[Expr, list[LoadOp]] = {}
        for load in (x for x in kernel.loads() if not x.is_lookup and not x.padded):
            step = (offset := nest.point.offset(load)).stride(columns)
            if (
                step is None
                or step.constant is None
                or abs(step.constant) > LONGEST_SHUFFLED_STRIDE
            ):
                for rows in (loop for loop in nest.loops[:-1] if offset.stride(loop) in (1, -1)):
                    crossing.setdefault(rows, []).append(load)
        rows = max(crossing, key=lambda loop: len(crossing[loop]), default=None)
        return rows and _Crossing(nest, rows, columns, crossing[rows][:MOST_TURNED])

    @property
    def outer(self) -> list[Expr]:
        return [loop for loop in self.nest.loops[:-1] if loop != self.rows]

    @property
    def extents(self) -> tuple[Expr, Expr]:
        return extent_of(self.rows), extent_of(self.columns)

    def side(self, load: LoadOp, target: Target) -> int:
        """The side of the squares: a vector's lanes, or fewer if half of those cover an extent."""
        side = min(target.lanes(), target.lanes(load.source_type.dtype))
        while side > 2 and any(at_most(extent, side // 2) for extent in self.extents):
            side //= 2
        return side


@dataclass(frozen=True, kw_only=True)
class Transpose(Schedule):
    name = "transpose"

    block: tuple[int, int]
    """The rows and the columns of a task."""

    @classmethod
    def applies_to(cls, kernel: TensorOp) -> bool:
        return _Crossing.of(kernel) is not None

    @classmethod
    def select(cls, kernel: TensorOp, target: Target, width: int | None) -> tuple[Self, str] | None:
        if any(at_most(extent, 2) for extent in _crossing_of(kernel).extents):
            return None
        return cls(block=BLOCK), "it reads across the rows that it writes"

    def check(self, kernel: TensorOp, target: Target) -> None:
        lanes = target.lanes()
        is_whole = all(extent % lanes == 0 for extent in self.block)
        require(is_whole, f"block must hold multiples of {lanes}, a vector's lanes")

    def tasks(self, kernel: TensorOp, target: Target) -> Tasks:
        crossing = _crossing_of(kernel)
        blocks = map(ceil_div, crossing.extents, self.block)
        elements = product(map(minimum, crossing.extents, self.block))
        cycles = ceil_div(elements * (ops_in(kernel) + 6 * len(crossing.turned)), target.lanes())
        return Tasks((product(map(extent_of, crossing.outer)), *blocks), cycles)

    def emit(self, f: KernelFunction) -> None:
        b, crossing, width = f.b, _crossing_of(f.tensor), f.target.lanes()
        (rows, columns), (height, pitch) = crossing.extents, self.block
        with f.each_task() as (i, row_block, column_block):
            outer = index.unflatten(i, list(map(extent_of, crossing.outer)))
            task = dict(zip(crossing.outer, outer, strict=True))
            top, left = row_block * height, column_block * pitch

            def point(row: Expr, column: Expr) -> Point:
                return crossing.nest.at(task | {crossing.rows: row, crossing.columns: column})

            def turn(load: LoadOp) -> SSAValue:
                side = crossing.side(load, f.target)
                turned = b.scratch(load.source_type.dtype.stored, height * pitch, "turned")
                with b.loop(ceil_div(block_length(columns, column_block, pitch), side)) as j:
                    for lanes in b.vectors(block_length(rows, row_block, height, side), side):
                        square = []
                        for n in range(side):  # past the last column, that one is read again
                            column = b.let(minimum(left + j * side + n, columns - 1), columns)
                            place = f.at(point(top + lanes.position, column)).place_of(load)
                            square.append(b.load_stored(*place, lanes))
                        whole, first = b.lanes(j * side, side, side), lanes.position - lanes.lane
                        for n, row in enumerate(b.transpose(square)):
                            b.store(row, turned, (first + n) * pitch + whole.position, whole)
                return turned

            copies = {load: turn(load) for load in crossing.turned}
            with b.loop(block_length(rows, row_block, height), "row") as row:
                length = block_length(columns, column_block, pitch, width)
                for lanes in b.vectors(length, width, f.group):
                    body = f.at(point(top + row, left + lanes.position), lanes)
                    for load, turned in copies.items():
                        body.given_as_stored(
                            load, b.load(turned, row * pitch + lanes.position, lanes)
                        )
                    body.store_result()


def _crossing_of(kernel: TensorOp) -> _Crossing:
    crossing = _Crossing.of(kernel)
    assert crossing is not None
    return crossing
