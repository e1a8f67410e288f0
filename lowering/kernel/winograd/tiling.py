"""How a Winograd convolution is cut into tiles and blocks of them, and what it costs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import SSAValue

from ....dialects.index import Expr, Shape, ceil_div, product
from ....dialects.kernel import KernelOp
from ...target.cpu import Target
from ..axes import ProductAxes, count_points, extent_of
from .transforms import TAPS

FLOAT_BYTES = 4
# Beyond this, larger blocks save few loads of weights, and only push the inputs out of the cache.
MOST_TILES = 48
# To load, transform and store one vector of a patch, along one axis.
INSTRUCTIONS_PER_POINT = 5
# Memory has a price too. Weights that grow by more than this must save so many cycles a byte.
SMALL_GROWTH, CYCLES_PER_ADDED_BYTE = 2 << 20, 0.5
# Stands for a dynamic batch, and for the dynamic side of an image.
TYPICAL_BATCH, TYPICAL_SIDE = 1, 32


@dataclass(frozen=True)
class Tiling:
    rows: Sequence[SSAValue]
    tiled: Sequence[SSAValue]
    """The axes among `rows` that the window slides along."""
    patch: int
    inputs: int
    outputs: int

    @staticmethod
    def of(kernel: KernelOp) -> Tiling:
        contract, roles = kernel.convolution, ProductAxes.of(kernel)
        assert contract is not None
        sizes = contract.extents[0], contract.extents[-1], count_points(roles.columns)
        return Tiling(roles.rows, contract.tiled, *(size.evaluate({}) for size in sizes))

    @property
    def tile(self) -> int:
        return self.patch - TAPS + 1

    @property
    def points(self) -> int:
        return self.patch ** len(self.tiled)

    @property
    def patch_rows(self) -> int:
        """The rows of points in a patch. A patch along a single axis has one."""
        return self.points // self.patch

    @property
    def tile_rows(self) -> int:
        return self.tile ** (len(self.tiled) - 1)

    def step(self, axis: SSAValue) -> int:
        return self.tile if axis in self.tiled else 1

    @property
    def grid(self) -> Shape:
        """The number of tiles along each of the rows' axes."""
        return tuple(ceil_div(extent_of(axis), self.step(axis)) for axis in self.rows)

    def most_tiles(self, target: Target) -> int:
        return min(
            target.machine.scratch_bytes // (self.points * self.inputs * FLOAT_BYTES), MOST_TILES
        )

    def block_for(self, target: Target) -> Expr:
        """The number of tiles in a block. Several blocks come in pairs, to share out evenly."""
        tiles, most = product(self.grid), max(self.most_tiles(target), 1)
        if tiles.constant is None or tiles.constant <= most:
            return Expr.of(tiles.constant or most)
        return ceil_div(tiles, ceil_div(tiles, 2 * most) * 2)

    def cycles(self, target: Target) -> float:
        tiles = self._typical(self.tile)
        blocks = -(-tiles // self.block_for(target).evaluate({}))
        vectors = sum(-(-channels // target.lanes()) for channels in (self.inputs, self.outputs))
        transforms = tiles * self.points * vectors * len(self.tiled) * INSTRUCTIONS_PER_POINT
        return (
            self._product_cycles(target, tiles, self.points, blocks) + transforms * target.cycles()
        )

    def direct_cycles(self, target: Target) -> float:
        return self._product_cycles(target, self._typical(1), TAPS ** len(self.tiled), blocks=1)

    def is_worth_its_memory(self, target: Target) -> bool:
        added = (self.points - TAPS ** len(self.tiled)) * self.inputs * self.outputs * FLOAT_BYTES
        saved = self.direct_cycles(target) - self.cycles(target)
        return added <= SMALL_GROWTH or saved >= CYCLES_PER_ADDED_BYTE * added

    def _typical(self, tile: int) -> int:
        count = 1
        for axis in self.rows:
            if axis in self.tiled:
                count *= -(-(extent_of(axis).constant or TYPICAL_SIDE) // tile)
            else:
                count *= extent_of(axis).constant or TYPICAL_BATCH
        return count

    def _product_cycles(self, target: Target, rows: int, points: int, blocks: int) -> float:
        """The cycles to multiply, or to fetch weights: once a block, if they outgrow the cache."""
        weights = points * self.inputs * self.outputs
        trips = blocks if weights * FLOAT_BYTES > target.machine.l2_share else 1
        loading = trips * weights * FLOAT_BYTES / target.machine.memory_bytes_per_cycle
        return max(rows * weights / target.lanes() * target.cycles(), loading)
