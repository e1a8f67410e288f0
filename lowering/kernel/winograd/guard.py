"""Decides at run time whether a tile may take Winograd's method.

The transforms mix all inputs of a patch, so each result gets rounding errors, and any NaN, from
outside its window. That is harmless if every window holds a fair share of the patch:

    energy(window) = the sum of (input * importance of its channel)^2
    least <= total energy < infinity, and each energy >= mean energy / MOST_IMBALANCE

A window of zeros beside one that is not fails this, as does one beside huge filler or a NaN.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from itertools import product, starmap

from xdsl.dialects import arith
from xdsl.dialects.builtin import f32
from xdsl.ir import SSAValue

from ....dialects.index import Expr, Index, minimum
from ...to_loops.builder import LoopBuilder
from ...to_loops.emitter import lanes_of
from ...to_loops.schedules.combiners import Combiner
from .tiling import Tiling
from .transforms import TAPS

# A ratio of energies, so an error can grow by its root. On photographs, ResNets stay below 8.
MOST_IMBALANCE = 32
# Below this, squares may have underflowed.
LEAST_ENERGY = 2.0**-100


def add_energies(
    b: LoopBuilder,
    energies: Sequence[SSAValue],
    pixels: Sequence[SSAValue],
    importance: SSAValue | None,
) -> list[SSAValue]:
    """Adds the energy of one vector of channels, for each of some pixels."""
    weighed = (pixel if importance is None else b.mul(pixel, importance) for pixel in pixels)
    return [b.fma(x, x, energy) for x, energy in zip(weighed, energies, strict=True)]


def _is_balanced(
    b: LoopBuilder, windows: Sequence[SSAValue], beyond: Sequence[SSAValue] = ()
) -> SSAValue:
    """The check itself. Each lane is a window's energy. `beyond` has those of pixels in none."""
    lanes = lanes_of(windows[0]) or 1
    count, least = lanes * len(windows), reduce(b.at_most, windows)
    total = Combiner.of("sum", f32).join_lanes(b, reduce(b.add, [*windows, *beyond]))
    while lanes := lanes // 2:
        least = b.at_most(*(b.shuffle(least, least, range(n, n + lanes)) for n in (0, lanes)))
    share, both = b.mul(total, 1 / (MOST_IMBALANCE * count)), partial(b.apply, arith.AndIOp)
    is_in_range = both(b.compare("oge", total, LEAST_ENERGY), b.compare("olt", total, math.inf))
    return both(is_in_range, b.compare("oge", b.first_lane(least), share))


class SquareGuard:
    """The guard of a square patch. Its energies stay vectors over the channels until the end."""

    def __init__(self, b: LoopBuilder, tiling: Tiling, lanes: int) -> None:
        self.b, self.tiling, self.vector = b, tiling, b.lanes(0, lanes, lanes)
        self.rows = b.scratch(f32, tiling.patch * tiling.tile * lanes, "row_energies")

    def add_row(self, row: Expr, pixels: Sequence[SSAValue]) -> None:
        for x in range(self.tiling.tile):
            window = reduce(self.b.add, pixels[x : x + self.tiling.taps])
            self.b.store(window, self.rows, self._offset(row, x), self.vector)

    def is_balanced(self, height: Expr, width: Expr) -> SSAValue:
        """Emits whether a tile may use Winograd's method. `height` by `width` windows count."""
        b, tiling, lanes = self.b, self.tiling, self.vector.width

        def window(y: Expr, x: Expr) -> SSAValue:
            offsets = (self._offset(y + n, x) for n in range(tiling.taps))
            return reduce(b.add, (b.load(self.rows, offset, self.vector) for offset in offsets))

        def places(count: Expr) -> list[Expr]:
            later = (b.let(minimum(n, count - 1), tiling.tile) for n in range(1, tiling.tile))
            return [Expr(), *later]

        windows = list(starmap(window, product(places(height), places(width))))
        windows *= max(lanes // len(windows), 1)
        return _is_balanced(
            b, [b.totals(windows[n : n + lanes]) for n in range(0, len(windows), lanes)]
        )

    def _offset(self, row: Expr, x: Index) -> Expr:
        return (row * self.tiling.tile + x) * self.vector.width + self.vector.lane


class LineGuard:
    """The guard of a block of tiles along one axis. It keeps the energy of each patch's pixels."""

    def __init__(self, b: LoopBuilder, tiling: Tiling, lanes: int, block: int) -> None:
        self.b, self.tiling, self.lanes = b, tiling, lanes
        self.stride = -(-tiling.patch // lanes) * lanes
        self.pixels = b.scratch(f32, (block + tiling.halo) * self.stride, "energies")

    def add_patch(self, slot: Expr, pixels: Sequence[SSAValue]) -> None:
        b, n = self.b, self.lanes
        filled = [*pixels, *[b.constant(0, pixels[0].type)] * (self.stride - len(pixels))]
        for first in range(0, self.stride, n):
            lanes = b.lanes(slot * self.stride + first, n, n)
            b.store(b.totals(filled[first : first + n]), self.pixels, lanes.position, lanes)

    def is_balanced(self, slot: Expr, present: Expr) -> SSAValue:
        """Emits whether a tile may use Winograd's method. Its first `present` windows count."""
        b, tiling, (dilation,) = self.b, self.tiling, self.tiling.dilations.values()
        taps, tile = TAPS[tiling.patch], b.lanes(0, tiling.tile, tiling.tile)

        def offset(tap: int) -> Expr:
            return (slot + tap // taps * dilation) * self.stride + tap % taps

        pixels = (b.load(self.pixels, offset(n) + tile.lane, tile) for n in range(tiling.taps))
        windows = reduce(b.add, pixels)
        if (mask := b.lanes(0, tiling.tile, present).mask) is not None:
            windows = b.select(mask, windows, b.first_lane(windows))
        # The taps that fill the last part are 0, but what they meet is mixed in all the same.
        unused = range(tiling.taps, tiling.parts * taps)
        beyond = [b.load(self.pixels, offset(n) + tiling.tile - 1) for n in unused]
        return _is_balanced(b, [windows], beyond)
