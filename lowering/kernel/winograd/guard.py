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

from xdsl.dialects import arith
from xdsl.dialects.builtin import VectorType, f32
from xdsl.ir import SSAValue

from ....dialects.index import Expr, Index, minimum
from ...to_loops.builder import LoopBuilder
from ...to_loops.schedules.combiners import Combiner
from .tiling import Tiling
from .transforms import TAPS

# A ratio of energies, so an error can grow by its root. On photographs, ResNets stay below 8.
MOST_IMBALANCE = 32
# Below this, squares may have underflowed.
LEAST_ENERGY = 2.0**-100


class Guard:
    """Emits the check of a patch's energies. They stay vectors over the channels until the end."""

    def __init__(self, b: LoopBuilder, tiling: Tiling, lanes: int) -> None:
        self.b, self.tiling, self.lanes = b, tiling, lanes
        self.pixels = b.scratch(f32, tiling.patch * lanes, "energies")
        self.rows = b.scratch(f32, tiling.patch_rows * tiling.tile * lanes, "row_energies")

    def start_row(self) -> None:
        for x in range(self.tiling.patch):
            self._store(self.b.constant(0, VectorType(f32, [self.lanes])), self.pixels, x)

    def include(self, pixels: Sequence[SSAValue], importance: SSAValue | None) -> None:
        """Adds the energy of one vector of channels, for each pixel of a row of the patch."""
        for x, pixel in enumerate(pixels):
            weighed = pixel if importance is None else self.b.mul(pixel, importance)
            self._store(self.b.fma(weighed, weighed, self._load(self.pixels, x)), self.pixels, x)

    def finish_row(self, row: Expr) -> None:
        pixels = [self._load(self.pixels, x) for x in range(self.tiling.patch)]
        for x in range(self.tiling.tile):
            self._store(
                reduce(self.b.add, pixels[x : x + TAPS]), self.rows, row * self.tiling.tile + x
            )

    def is_balanced(self, height: Expr, width: Expr) -> SSAValue:
        """Emits whether the tile may use Winograd's method.

        Of its windows, only `height` by `width` are inside the image.
        """
        b, tiling, lanes = self.b, self.tiling, self.lanes
        taps = range(tiling.patch_rows - tiling.tile_rows + 1)

        def window(y: Expr, x: Expr) -> SSAValue:
            return reduce(b.add, (self._load(self.rows, (y + n) * tiling.tile + x) for n in taps))

        ys = [b.let(minimum(y, height - 1), tiling.tile) for y in range(1, tiling.tile_rows)]
        xs = [b.let(minimum(x, width - 1), tiling.tile) for x in range(1, tiling.tile)]
        windows = [window(y, x) for y in [Expr(), *ys] for x in [Expr(), *xs]]
        windows *= max(lanes // len(windows), 1)
        energies = [b.totals(windows[n : n + lanes]) for n in range(0, len(windows), lanes)]
        total = Combiner.of("sum", f32).join_lanes(b, reduce(b.add, energies))
        share, both = (
            b.mul(total, 1 / (MOST_IMBALANCE * len(windows))),
            partial(b.apply, arith.AndIOp),
        )
        least = reduce(b.at_most, energies)
        while lanes := lanes // 2:
            halves = (b.shuffle(least, least, range(n, n + lanes)) for n in (0, lanes))
            least = b.at_most(*halves)
        is_in_range = both(b.compare("oge", total, LEAST_ENERGY), b.compare("olt", total, math.inf))
        return both(is_in_range, b.compare("oge", b.first_lane(least), share))

    def _load(self, buffer: SSAValue, vector: Index) -> SSAValue:
        lanes = self.b.lanes(vector * self.lanes, self.lanes, self.lanes)
        return self.b.load(buffer, lanes.position, lanes)

    def _store(self, value: SSAValue, buffer: SSAValue, vector: Index) -> None:
        lanes = self.b.lanes(vector * self.lanes, self.lanes, self.lanes)
        self.b.store(value, buffer, lanes.position, lanes)
