"""How a matrix product is cut up, so that what it reads again is still in the cache.

              piece                     panel
            +-------+-------+         +---+---+---+
      block |///////|       |   piece |///|   |   |     The left part stays in the second-level
            +-------+-------+    @    +---+---+---+     cache while a run of panels goes past it.
            |       |       |         |   |   |   |
            +-------+-------+         +---+---+---+

Nothing here depends on the number of threads, and so neither does the order of any sum.
"""

from __future__ import annotations

from dataclasses import dataclass

from ....dialects.index import Expr, Shape, ceil_div, maximum, product
from ....dialects.tensor import DType
from ...target.cpu import Target
from .tiles import STEPS_PER_ROUND

# A weight comes from memory once for each block. With this many rows for each lane, a core needs
# one byte a cycle, which the prefetches can bring.
ROWS_PER_LANE = 8
# Adding n floats one by one loses up to n roundings, so a longer sum is made of partial sums.
LONGEST_SUM = 1024
SHORTEST_PIECE = 128
# The rest of the cache is for the results, and for lines that collide.
CACHE_SHARE = 0.8
# The left factor's piece is fetched again for each run, whose partial sums wait on the stack.
COLUMNS_PER_RUN = 192


@dataclass(frozen=True)
class Blocking:
    block_rows: Expr
    """A whole number of tiles."""
    most_block_rows: int
    piece_depth: int
    """Along the product's last axis."""
    piece_taps: int
    """The points of its other axes in a piece. A convolution has such."""
    run_panels: int

    @staticmethod
    def of(
        target: Target, dtype: DType, rows: Expr, extents: Shape, height: int, width: int
    ) -> Blocking:
        taps, depth = product(extents[:-1]), extents[-1]
        # Blocks come in equal pairs. Two threads then meet the same rows in every kernel, and
        # need none from each other's caches.
        ideal = ROWS_PER_LANE * target.lanes(dtype)
        blocks = maximum((rows + ideal // 2) // (2 * ideal) * 2, 1)
        block_rows = maximum(ceil_div(ceil_div(rows, blocks), height), 1) * height
        # The tallest blocks are one pair, just short of 3.5 times the ideal together.
        most_rows = block_rows.constant or -(-ideal * 7 // (4 * height)) * height

        # The cache holds the block's piece, this panel's, and the next one's as it arrives.
        bytes_per_step = ((block_rows.constant or ideal) + 2 * width) * dtype.numpy.itemsize
        fitting = int(CACHE_SHARE * target.cache_bytes / bytes_per_step)
        longest = min(max(fitting, SHORTEST_PIECE), LONGEST_SUM) // STEPS_PER_ROUND
        rounds = ceil_div(depth, STEPS_PER_ROUND)
        pieces = ceil_div(rounds, longest)
        most_taps = max(longest // (rounds.constant or longest), 1)
        piece_taps = ceil_div(taps, ceil_div(taps, most_taps)).constant or most_taps
        is_whole = pieces == 1 and taps == piece_taps
        return Blocking(
            block_rows,
            most_rows,
            piece_depth=(ceil_div(rounds, pieces).constant or longest) * STEPS_PER_ROUND,
            piece_taps=piece_taps,
            run_panels=1 if is_whole else max(COLUMNS_PER_RUN // width, 1),
        )
