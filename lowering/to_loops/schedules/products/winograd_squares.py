"""Winograd's transforms for a window of 3 x 3: along the rows of a patch, and down its columns."""

from collections.abc import Callable, Sequence
from functools import partial

from xdsl.dialects import arith
from xdsl.dialects.builtin import i32
from xdsl.ir import SSAValue

from .....dialects.index import Expr, Index
from .....dialects.kernel import ContractOp
from ....kernel.axes import Point, unflatten
from ....kernel.winograd.guard import SquareGuard
from ....kernel.winograd.transforms import from_points, to_points
from ...builder import Lanes
from ...emitter import Emitter
from ..function import KernelFunction
from ..tiles import TileDriver
from .winograd_loops import Grid, WinogradLoops, whole


class SquareLoops(WinogradLoops):
    def __init__(
        self, f: KernelFunction, contract: ContractOp, driver: TileDriver, block: int
    ) -> None:
        super().__init__(f, contract, driver, block)
        n = self.tiling.patch
        self.halfway = Grid(f, n, n, max(self.channels, self.width), "halfway")
        self.guard = SquareGuard(f.b, self.tiling, self.lanes)

    def transform_block(self, first: Expr, count: Expr) -> None:
        b, (down, _, _) = self.b, self.contract.axes
        with b.loop(count, "tile") as slot:
            corner = self.corner(first + slot)
            with b.loop(self.tiling.patch, "row") as row:
                energies = self.transform_row(corner | {down: row}, self.halfway, row, 0)
                self.guard.add_row(row, energies)
            is_balanced = self.guard.is_balanced(*self.present(corner))
            self._down_columns(
                to_points, self.halfway, 0, self.inputs, slot * self.channels, self.channels
            )
            b.store(b.constant(0, i32), self.is_direct, slot)
            with b.when(b.apply(arith.XOrIOp, is_balanced, 1)):
                self._keep_patch(corner, slot)

    def _keep_patch(self, corner: Point, slot: Expr) -> None:
        """Overwrites a patch's transform with the patch, for the direct method."""
        b, taps = self.b, self.contract.axes[:-1]
        with b.loop(self.tiling.points, "pixel") as pixel:
            read = self.left_factor.reader(corner | unflatten(pixel, taps))
            for lanes in b.vectors(self.tiling.inputs, self.lanes):
                value = read(lanes)
                self.inputs.store(value, 0, pixel, slot * self.channels, whole(lanes))
                self.mark_unless_zero(value, slot)

    def _down_columns(
        self,
        transform: Callable[[Emitter, Sequence[SSAValue]], Sequence[SSAValue]],
        source: Grid,
        start: Index,
        target: Grid,
        to: Index,
        length: int,
    ) -> None:
        with self.b.loop(self.tiling.patch, "column") as x:
            for lanes in self.b.vectors(length, self.lanes):
                column = [source.load(y, x, start, lanes) for y in range(self.tiling.patch)]
                for y, value in enumerate(transform(self.b, column)):
                    target.store(value, y, x, to, lanes)

    def transform_back(self, slot: Expr) -> None:
        self._down_columns(
            from_points, self.products, slot * self.width, self.halfway, 0, self.width
        )
        with self.b.loop(self.tiling.tile, "row") as y:
            for lanes in self.b.vectors(self.width, self.lanes):
                row = [self.halfway.load(y, x, 0, lanes) for x in range(self.tiling.patch)]
                for x, value in enumerate(from_points(self.b, row)):
                    self.results.store(value, y, x, 0, lanes)

    def sum_windows(self, corner: Point, slot: Expr, panel: Expr) -> None:
        """Convolves a tile directly, one vector of columns at a time, in half the registers."""
        b, tiling, depth = self.b, self.tiling, self.tiling.inputs
        height = min(self.f.target.vector_registers // 2 // tiling.tile, tiling.tile)
        pixels = [(y, x) for y in range(height) for x in range(tiling.tile)]
        zeros = [self.driver.zero] * len(pixels)

        def one_tap(
            top: Expr, lanes: Lanes, tap: Expr, totals: Sequence[SSAValue]
        ) -> list[SSAValue]:
            down, along = divmod(tap, tiling.taps)
            taps = [b.let(n, tiling.taps) for n in (down, along)]
            first = self.inputs.offset(top + down, along, slot * self.channels)
            first = b.let(first, self.inputs.offset(tiling.patch, 0, 0))
            starts = [first + self.inputs.offset(y, x, 0) for y, x in pixels]
            weight = self.reader_of_tap(panel, taps, lanes)

            def step(k: Expr, sums: Sequence[SSAValue]) -> list[SSAValue]:
                inputs, factor = (b.load(self.inputs.buffer, at + k) for at in starts), weight(k)
                return [b.fma(x, factor, total) for x, total in zip(inputs, sums, strict=True)]

            return list(map(b.add, totals, b.fold(depth, zeros, step)))

        with b.loop(tiling.tile // height, "rows") as n:
            for lanes in b.vectors(self.width, self.lanes):
                taps = tiling.taps**2
                totals = b.fold(taps, zeros, partial(one_tap, n * height, lanes), "tap")
                for (y, x), total in zip(pixels, totals, strict=True):
                    self.results.store(total, n * height + y, x, 0, lanes)
