"""How a Winograd convolution is cut into tiles and blocks of them, and what it costs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.ir import SSAValue

from ....dialects.index import Expr, Shape, ceil_div, maximum, minimum, product
from ....dialects.kernel import ContractOp, KernelOp
from ...target.cpu import Target
from ..axes import Axes, ProductAxes, count_points, extent_of
from .transforms import TAPS, tile_of

FLOAT_BYTES = 4
# Beyond this, larger blocks save few loads of weights, and only push the inputs out of the cache.
MOST_TILES = 48
# To load, transform and store one vector of a patch, along one axis.
INSTRUCTIONS_PER_POINT = 5
# Memory has a price too. Weights that grow by more than this must save so many cycles a byte.
SMALL_GROWTH, CYCLES_PER_ADDED_BYTE = 2 << 20, 0.5
# Stands for a dynamic batch, for the dynamic side of an image, and for the length of a signal.
TYPICAL_BATCH, TYPICAL_SIDE, TYPICAL_LINE = 1, 32, 128


@dataclass(frozen=True)
class Tiling:
    """The tiles of a convolution.

    A dilated window meets only every d-th input, so d tiles interleave. A long window along one
    axis is cut into `parts` as long as a tile. Then each part's patch is that of a later tile, and
    is transformed only once.
    """

    rows: Sequence[SSAValue]
    dilations: Mapping[SSAValue, int]
    """By the axes among `rows` that the window slides along."""
    taps: int
    """The length of the window, along each of those."""
    patch: int
    inputs: int
    outputs: int

    @staticmethod
    def of(kernel: KernelOp) -> Tiling:
        contract, roles = kernel.convolution, ProductAxes.of(kernel)
        assert contract is not None
        sizes = contract.extents[0], contract.extents[-1], count_points(roles.columns)
        numbers = (int(size.evaluate({})) for size in sizes)
        return Tiling(roles.rows, dilations_of(contract), contract.window, *numbers)

    @property
    def tiled(self) -> list[SSAValue]:
        return list(self.dilations)

    @property
    def tile(self) -> int:
        return tile_of(self.patch)

    @property
    def points(self) -> int:
        return self.patch ** len(self.tiled)

    @property
    def parts(self) -> int:
        return -(-self.taps // TAPS[self.patch])

    @property
    def depth(self) -> int:
        """The length of the sum at each point."""
        return self.parts * self.inputs

    @property
    def halo(self) -> int:
        """How many more patches than tiles a block needs, for the later parts of its windows."""
        return (self.parts - 1) * self.dilations[self.tiled[-1]]

    @property
    def order(self) -> list[SSAValue]:
        """The axes of the grid. With a halo, tiles must follow each other along the window."""
        return sorted(self.rows, key=lambda axis: self.halo > 0 and axis in self.tiled)

    @property
    def grid(self) -> Shape:
        """The number of patches along each axis."""
        return tuple(self._patches(axis, extent_of(axis)) for axis in self.order)

    @property
    def tiles(self) -> Expr:
        """The number of tiles, with the idle ones that the halos between two lines make."""
        return maximum(product(self.grid) - self.halo, 0)

    def corner(self, axis: SSAValue, tile: Expr) -> Expr:
        """The position of a tile's first result."""
        if (dilation := self.dilations.get(axis)) is None:
            return tile
        return tile // dilation * (self.tile * dilation) + tile % dilation

    def corner_before(self, axis: SSAValue, position: Expr) -> Expr:
        """The corner of the tile that holds the result at `position`."""
        if (dilation := self.dilations.get(axis)) is None:
            return position
        return position // (span := self.tile * dilation) * span + position % dilation

    def most_tiles(self, target: Target) -> int:
        fitting = target.machine.scratch_bytes // (self.points * self.inputs * FLOAT_BYTES)
        return min(fitting - self.halo, MOST_TILES)

    def block_for(self, target: Target) -> Expr:
        """The number of tiles in a block. Several blocks come in pairs, to share out evenly."""
        tiles, most = self.tiles, max(self.most_tiles(target), 1)
        if tiles.constant is None or tiles.constant <= most:
            return Expr.of(tiles.constant or most)
        return ceil_div(tiles, ceil_div(tiles, 2 * most) * 2)

    def cycles(self, target: Target) -> float:
        tiles = math.prod(self._patches(x, self._typical(x)).evaluate({}) for x in self.rows)
        tiles -= self.halo
        blocks = -(-tiles // self.block_for(target).evaluate({}))
        inputs, outputs = (
            -(-channels // target.lanes()) for channels in (self.inputs, self.outputs)
        )
        vectors = (tiles + blocks * self.halo) * inputs + tiles * outputs
        transforms = vectors * self.points * len(self.tiled) * INSTRUCTIONS_PER_POINT
        products = self._product_cycles(target, tiles, self.points * self.parts, blocks)
        return products + transforms * target.cycles()

    def direct_cycles(self, target: Target) -> float:
        rows = product(map(self._typical, self.rows)).evaluate({})
        return self._product_cycles(target, rows, self.taps ** len(self.tiled), blocks=1)

    def is_worth_its_memory(self, target: Target, speed_up: float) -> bool:
        matrices = self.points * self.parts - self.taps ** len(self.tiled)
        added = matrices * self.inputs * self.outputs * FLOAT_BYTES
        saved = self.direct_cycles(target) / speed_up - self.cycles(target)
        return added <= SMALL_GROWTH or saved >= CYCLES_PER_ADDED_BYTE * added

    def _patches(self, axis: SSAValue, extent: Expr) -> Expr:
        if (dilation := self.dilations.get(axis)) is None:
            return extent
        if dilation == 1:
            return ceil_div(extent, self.tile) + self.halo
        whole, rest = divmod(extent, self.tile * dilation)
        return whole * dilation + minimum(rest, dilation) + self.halo

    def _typical(self, axis: SSAValue) -> Expr:
        side = TYPICAL_SIDE if self.tiled[1:] or axis not in self.rows[-1:] else TYPICAL_LINE
        return Expr.of(extent_of(axis).constant or (side if axis in self.tiled else TYPICAL_BATCH))

    def _product_cycles(self, target: Target, rows: int, points: int, blocks: int) -> float:
        """The cycles to multiply, or to fetch weights: once a block, if they outgrow the cache."""
        weights = points * self.inputs * self.outputs
        trips = blocks if weights * FLOAT_BYTES > target.machine.l2_share else 1
        loading = trips * weights * FLOAT_BYTES / target.machine.memory_bytes_per_cycle
        return max(rows * weights / target.lanes() * target.cycles(), loading)


def dilations_of(contract: ContractOp) -> dict[SSAValue, int]:
    """For each axis that a Winograd convolution tiles, the distance between a patch's inputs."""
    axes = Axes()
    index = contract.lhs.index(axes)
    return {
        axis: max((at.stride(axes[point]) or Expr()).constant or 0 for at in index)
        for axis, point in zip(contract.tiled, contract.axes, strict=False)
    }
