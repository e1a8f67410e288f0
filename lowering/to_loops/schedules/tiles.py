"""The tile driver: the register tile that products, convolutions and attention all multiply in.

A tile holds `height` rows by some vectors of sums. Each step along K loads the vectors once,
broadcasts one scalar for each row, and runs the microkernel on each pair.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from xdsl.dialects.builtin import StringAttr, VectorType
from xdsl.ir import SSAValue

from ....dialects import native
from ....dialects.index import Expr, Index, at_most, ceil_div, lies_within, minimum
from ...target.microkernels import MICROKERNELS, Microkernel
from ..builder import LoopBuilder

# Steps that share one count, one branch and one prefetch.
UNROLLED_STEPS = 4

OuterProduct: TypeAlias = tuple[Sequence[SSAValue], Sequence[SSAValue]]
"""The scalars of the left factor and the vectors of the right one, at one step."""


@dataclass(frozen=True)
class Tile:
    """One iteration of the loop over tiles."""

    b: LoopBuilder
    number: Expr
    first: Expr
    present: Expr
    """The number of the tile's rows that exist."""
    heights: Sequence[int]
    """The heights that the tile may have, from the lowest. Each gets code of its own."""
    total: Expr

    def row(self, r: Index) -> Expr:
        row = self.first + r
        return row if lies_within(row, self.total) else self.b.let(row, self.total)

    def variants(self) -> Iterator[list[Expr]]:
        """Emits the body of the `for` statement for each height, and gives it the rows.

        At run time, the lowest that holds the present rows runs. One that reaches past the last
        row repeats it, and the extra sums are to be dropped.
        """
        b, below = self.b, 0
        for height in self.heights:
            if len(self.heights) == 1:
                yield self._rows(height)
                return
            with b.when(b.compare("ult", b.index(self.present - below - 1), height - below)):
                yield self._rows(height)
            below = height

    def _rows(self, height: int) -> list[Expr]:
        if self.total.constant is not None or height <= 2:
            return list(map(self.row, range(height)))
        last = self.total - 1
        return [self.b.let(minimum(self.first + r, last), self.total) for r in range(height)]


@dataclass(frozen=True)
class TileDriver:
    b: LoopBuilder
    microkernel: Microkernel
    height: int
    lanes: int

    @staticmethod
    def of(b: LoopBuilder, microkernel: str, height: int, lanes: int) -> TileDriver:
        return TileDriver(b, MICROKERNELS[microkernel], height, lanes)

    @property
    def zero(self) -> SSAValue:
        return self.b.constant(0, VectorType(self.microkernel.sums.scalar, [self.lanes]))

    def tiles(
        self, start: Index, count: Index, total: Index, overlaps: bool = False
    ) -> Iterator[Tile]:
        """A loop over the tiles of `count` rows from `start`, among `total` rows.

        `start` is a multiple of the height, and so is `count` unless it reaches the end. If it
        `overlaps`, the last tile moves back to be whole, which saves the code for a lower one.
        """
        b, height, total = self.b, self.height, Expr.of(total)
        with b.loop(ceil_div(count, height), "tile") as number:
            first = b.let(start + number * height, total)
            if overlaps:
                first = b.let(minimum(first, total - height), total - height + 1)
            if overlaps or total % height == 0:
                yield Tile(b, number, first, Expr.of(height), [height], total)
            else:
                if total.constant is None:
                    heights = {height, 1, *range(2, height, 2)}
                else:
                    heights = {min(height, total.constant), total.constant % height}
                yield Tile(b, number, first, minimum(total - first, height), sorted(heights), total)

    def multiply(
        self,
        depth: Index,
        sums: Sequence[SSAValue],
        factors: Callable[[Expr], Sequence[OuterProduct]],
        prefetch: Callable[[Expr, int], None] | None = None,
        unroll: int = UNROLLED_STEPS,
    ) -> Sequence[SSAValue]:
        """Adds the outer products `factors(k)` to `sums`, for each k below `depth`.

        `sums` has one vector for each outer product, then each scalar, then each vector.
        `prefetch(k, steps)` is called once for each group of unrolled steps.
        """
        b, depth = self.b, Expr.of(depth)
        steps = unroll if depth % unroll == 0 else 1
        if at_most(1, depth) and at_most(depth, unroll):
            steps = depth.constant or steps

        def step(k: Expr, sums: Sequence[SSAValue]) -> list[SSAValue]:
            running = iter(sums)
            return [
                self._multiply_add(splat, vector, next(running))
                for scalars, vectors in factors(k)
                for splat in (b.splat(scalar, self.lanes) for scalar in scalars)
                for vector in vectors
            ]

        def unrolled(n: Expr, sums: Sequence[SSAValue]) -> Sequence[SSAValue]:
            if prefetch is not None:
                prefetch(n * steps, steps)
            return b.fold(steps, sums, lambda k, x: step(n * steps + k, x), "step", unroll=True)

        return b.fold(depth // steps, sums, unrolled)

    def _multiply_add(self, lhs: SSAValue, rhs: SSAValue, sums: SSAValue) -> SSAValue:
        if self.microkernel.instruction == "fma":
            return self.b.fma(lhs, rhs, sums)
        name = StringAttr(self.microkernel.name)
        return self.b.apply(native.DotOp, lhs, rhs, sums, microkernel=name)


def block_length(length: Expr, block: Expr, most: int, width: int = 1) -> Expr:
    """The length of one block, when `length` is cut into blocks of at most `most`."""
    if length % most == 0:
        return Expr.of(most)
    vectors, rest = divmod(length, width)
    if rest == 0:  # counted in vectors, it is plain to the builder that no masked rest is needed
        return minimum(vectors - block * (most // width), most // width) * width
    return minimum(length - block * most, most)
