"""Winograd's transforms for a window along one axis, which may be long and so come in parts.

inputs    0 1 2 3 4 5 6 7 8 9 10
patch 0   x x x x x x x             part 0 of tile 0
patch 1           x x x x x x x     part 1 of tile 0, and part 0 of tile 1
"""

from collections.abc import Sequence
from functools import partial

from xdsl.dialects import arith
from xdsl.dialects.builtin import i32
from xdsl.ir import SSAValue

from .....dialects.index import Expr
from .....dialects.kernel import ContractOp
from ....kernel.axes import Point, count_points, unflatten
from ....kernel.winograd.guard import LineGuard
from ....kernel.winograd.transforms import TAPS, from_points
from ...builder import Lanes
from ..function import KernelFunction
from ..tiles import TileDriver
from .winograd_loops import WinogradLoops


class LineLoops(WinogradLoops):
    def __init__(
        self, f: KernelFunction, contract: ContractOp, driver: TileDriver, block: int
    ) -> None:
        super().__init__(f, contract, driver, block)
        self.guard = LineGuard(f.b, self.tiling, self.lanes, block)

    def transform_block(self, first: Expr, count: Expr) -> None:
        b, tiling, (along, *parts, _) = self.b, self.tiling, self.contract.axes
        ((axis, dilation),) = tiling.dilations.items()
        with b.loop(count + tiling.halo, "patch") as slot:
            # A patch of the halo lies past the last result, so it is reached from the line's start.
            patch = self.corner(first + slot) | dict.fromkeys(parts, Expr())
            patch[along], patch[axis] = divmod(patch[axis], dilation)
            self.guard.add_patch(
                slot, self.transform_row(patch, self.inputs, 0, slot * self.channels)
            )
        with b.loop(count, "tile") as slot:
            (present,) = self.present(corner := self.corner(first + slot))
            b.store(b.constant(0, i32), self.is_direct, slot)
            is_refused = b.apply(arith.XOrIOp, self.guard.is_balanced(slot, present), 1)
            with b.when(b.apply(arith.AndIOp, is_refused, b.compare("sgt", b.index(present), 0))):
                self._mark(corner, slot)

    def _mark(self, corner: Point, slot: Expr) -> None:
        b, pixels = self.b, self.contract.axes[:-1]
        with b.loop(count_points(pixels), "pixel") as pixel:
            read = self.left_factor.reader(corner | unflatten(pixel, pixels))
            for lanes in b.vectors(self.tiling.inputs, self.lanes):
                self.mark_unless_zero(read(lanes), slot)

    def transform_back(self, slot: Expr) -> None:
        for lanes in self.b.vectors(self.width, self.lanes):
            points = range(self.tiling.patch)
            products = [self.products.load(0, x, slot * self.width, lanes) for x in points]
            for x, value in enumerate(from_points(self.b, products)):
                self.results.store(value, 0, x, 0, lanes)

    def sum_windows(self, corner: Point, slot: Expr, panel: Expr) -> None:
        b, tiling, (along, *parts, _) = self.b, self.tiling, self.contract.axes
        zeros = [self.driver.zero] * tiling.tile

        def one_tap(lanes: Lanes, tap: Expr, totals: Sequence[SSAValue]) -> list[SSAValue]:
            part, own = divmod(tap, TAPS[tiling.patch])
            part, own = b.let(part, tiling.parts), b.let(own, TAPS[tiling.patch])
            patch = corner | dict.fromkeys(parts, part)
            weight = self.reader_of_tap(panel, [own], lanes)
            readers = [
                self.left_factor.reader(patch | {along: own + x}) for x in range(tiling.tile)
            ]

            def step(k: Expr, sums: Sequence[SSAValue]) -> list[SSAValue]:
                inputs = (read(k) for read in readers)
                factor = weight(part * tiling.inputs + k)
                return [b.fma(x, factor, total) for x, total in zip(inputs, sums, strict=True)]

            return list(map(b.add, totals, b.fold(tiling.inputs, zeros, step)))

        for lanes in b.vectors(self.width, self.lanes):
            for x, total in enumerate(b.fold(tiling.taps, zeros, partial(one_tap, lanes), "tap")):
                self.results.store(total, 0, x, 0, lanes)
