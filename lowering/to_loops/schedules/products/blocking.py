"""How a matrix product is cut into blocks, so that what it reads again is still in the cache.

             K block                    panel
            +-------+-------+         +---+---+---+
    M block |///////|       | K block |///|   |   |     The left part stays in the second-level
            +-------+-------+    @    +---+---+---+     cache while an N block of panels goes past.
            |       |       |         |   |   |   |
            +-------+-------+         +---+---+---+

The K blocks never depend on the number of threads, and so neither does the order of any sum.
"""

from __future__ import annotations

from dataclasses import dataclass

from .....dialects.index import Expr, Shape, ceil_div, maximum, product
from ....target.cpu import Target
from ..tiles import UNROLLED_STEPS

# A weight comes from memory once for each M block. With this many rows for each lane, a core needs
# one byte a cycle, which the prefetches can bring.
ROWS_PER_LANE = 8
# Adding n floats one by one loses up to n roundings, so a longer sum is made of partial sums.
LONGEST_K_BLOCK = 1024
SHORTEST_K_BLOCK = 128
# The rest of the cache is for the results, and for lines that collide.
CACHE_SHARE = 0.8
# The left factor's block is fetched again for each N block, whose partial sums wait on the stack.
N_BLOCK = 192


def choose_blocks(
    target: Target,
    lanes: int,
    itemsize: int,
    rows: Expr,
    steps: Shape,
    unit: int,
    tile: tuple[int, int],
) -> tuple[int, int, int]:
    """The sizes of the M, N and K blocks. `steps` has the extents of the product's own axes.

    A K block is a multiple of `unit` steps.
    """
    (height, width), taps, depth = tile, product(steps[:-1]), steps[-1]
    ideal = ROWS_PER_LANE * lanes
    block_m = _in_equal_pairs(rows, ideal, height).constant or ideal

    # The cache holds the left block, this panel's K block, and the next one as it arrives.
    fitting = int(CACHE_SHARE * target.machine.l2_share / ((block_m + 2 * width) * itemsize))
    longest = min(max(fitting, SHORTEST_K_BLOCK), LONGEST_K_BLOCK) // unit
    groups = ceil_div(depth, unit)
    most_taps = max(longest // (groups.constant or longest), 1)
    block_taps = ceil_div(taps, ceil_div(taps, most_taps)).constant or most_taps
    block_groups = ceil_div(groups, parts := ceil_div(groups, longest)).constant or longest
    panels = 1 if parts == 1 and taps == block_taps else max(N_BLOCK // width, 1)
    return block_m, panels * width, block_taps * block_groups * unit


def _in_equal_pairs(rows: Expr, ideal: int, height: int) -> Expr:
    """The rows of an M block, in whole tiles and near the `ideal`.

    With an even number of equal blocks, a thread meets the same rows in every kernel, and needs
    none from another's cache.
    """
    blocks = maximum((rows + ideal // 2) // (2 * ideal) * 2, 1)
    return maximum(ceil_div(ceil_div(rows, blocks), height), 1) * height


@dataclass(frozen=True)
class Blocking:
    """The block sizes as they apply to one product. M and N are rounded up to tiles."""

    block_rows: Expr
    """The rows of an M block, in whole tiles. Dynamic rows get blocks near the given size."""
    most_block_rows: int
    block_panels: int
    """The number of panels in an N block."""
    block_depth: int
    """The steps of a K block along the product's last axis."""
    block_taps: int
    """The number of a convolution's taps, the points of the product's other axes, in a K block."""

    @staticmethod
    def of(rows: Expr, steps: Shape, tile: tuple[int, int], block: tuple[int, ...]) -> Blocking:
        (height, width), (m, n, k) = tile, block
        if rows.constant is None:
            # The tallest blocks are one pair, just short of 3.5 times the ideal together.
            block_rows, most = _in_equal_pairs(rows, m, height), -(-m * 7 // (4 * height)) * height
        else:
            most = -(-min(m, max(rows.constant, 1)) // height) * height
            block_rows = Expr.of(most)
        depth = min((ceil_div(steps[-1], UNROLLED_STEPS) * UNROLLED_STEPS).constant or k, k)
        taps = min(k // depth, product(steps[:-1]).constant or k)
        return Blocking(block_rows, most, -(-n // width), depth, taps)
