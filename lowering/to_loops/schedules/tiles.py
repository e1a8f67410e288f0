"""The register tile that products and attention share, and the model that sizes it.

A tile holds `height` rows by `vectors` vectors of sums. Each step along the depth loads the
vectors once, broadcasts one scalar for each row, and does `height * vectors` multiply-adds.
"""

from collections.abc import Callable, Iterator, Sequence

from xdsl.ir import SSAValue

from ....dialects.index import Expr, Index, at_most, minimum
from ....dialects.tensor import DType
from ...target.cpu import Target
from ..builder import LoopBuilder
from ..emitter import lanes_of

# Each row needs a general register for its address, and x86 has about this many to spare.
MOST_ROWS = 8
# Two multiply-adds and two loads start each cycle, and a multiply-add takes four.
PORTS, FMA_LATENCY = 2, 4
# The vectors stream in from the second-level cache, which keeps up about this many bytes a cycle
# and takes one more cycle for each.
CACHE_BYTES_PER_CYCLE = 40
# A load takes a slot from the front end even when a port is free.
CYCLES_PER_LOAD = 0.15
# Steps that share one count, one branch and one prefetch.
STEPS_PER_ROUND = 4
# Stands for a dynamic extent. Every height and width divides it, so no tile wins by luck.
MANY = 840 * 16


def tile_height(target: Target, vectors: int) -> int:
    """Registers hold the sums, the loaded vectors and one broadcast scalar."""
    return min((target.vector_registers - vectors - 1) // vectors, MOST_ROWS)


def _step_cycles(target: Target, height: int, vectors: int) -> float:
    loads, streaming = height + vectors, vectors * (1 + target.vector_bytes / CACHE_BYTES_PER_CYCLE)
    bound = max(height * vectors / PORTS, loads / PORTS, FMA_LATENCY, streaming)
    return bound + loads * CYCLES_PER_LOAD


def _panel_cycles(target: Target, rows: Expr, height: int, vectors: int) -> float:
    """One step of all the tiles that cover some rows."""
    tiles, last = divmod(rows.constant or MANY, height)
    whole, rest = (_step_cycles(target, tall, vectors) for tall in (height, last))
    return tiles * whole + (last and rest)


def choose_height(target: Target, vectors: int, rows: Expr) -> int:
    """The tallest tile, unless a lower one leaves no short rest, as 7 does of 49."""
    heights = range(tile_height(target, vectors), 0, -1)
    return min(heights, key=lambda height: _panel_cycles(target, rows, height, vectors))


def choose_panel_width(target: Target, dtype: DType, rows: Expr, columns: Expr) -> int:
    """The width that takes the fewest cycles, padding included."""
    lanes = target.lanes(dtype)

    def cycles(vectors: int) -> float:
        panels = -(-(columns.constant or MANY) // (vectors * lanes))
        if rows.constant is None and panels > 1:
            panels += panels % 2  # a single row has only the panels to share between two threads
        height = choose_height(target, vectors, rows)
        return panels * _panel_cycles(target, rows, height, vectors)

    return lanes * min(range(1, target.vector_registers // 2), key=cycles)


def piece_length(length: Expr, piece: Expr, most: int, width: int = 1) -> Expr:
    """The length of one piece, when `length` is cut into pieces of at most `most`."""
    if length % most == 0:
        return Expr.of(most)
    vectors, rest = divmod(length, width)
    if rest == 0:  # counted in vectors, it is plain to the builder that no masked rest is needed
        return minimum(vectors - piece * (most // width), most // width) * width
    return minimum(length - piece * most, most)


def tile_variants(b: LoopBuilder, remaining: Expr, total: Expr, height: int) -> Iterator[int]:
    """Emits the body of the `for` statement for each height of tile that `total` rows can need.

    At run time, the lowest one that holds the `remaining` rows runs, or else the tallest.
    """
    if total.constant is None:
        heights = {height, 1, *range(2, height, 2)}
    else:
        heights = {min(height, total.constant), total.constant % height} - {0}
    if len(heights) == 1:
        yield heights.pop()
        return
    below, present = 0, minimum(remaining, height)
    for tall in sorted(heights):
        with b.when(b.compare("ult", b.index(present - below - 1), tall - below)):
            yield tall
        below = tall


def tile_rows(b: LoopBuilder, first: Expr, height: int, total: Expr) -> list[Expr]:
    """A tile that reaches past the last row repeats it, and the extra sums are dropped."""
    exact = total.constant is not None or height <= 2
    rows = (first + r if exact else minimum(first + r, total - 1) for r in range(height))
    return [row if at_most(row + 1, total) else b.let(row, total) for row in rows]


def multiply(
    b: LoopBuilder,
    depth: Index,
    zeros: Sequence[SSAValue],
    scalars: Callable[[Expr], Sequence[SSAValue]],
    vectors: Callable[[Expr], Sequence[SSAValue]],
    prefetch: Callable[[Expr, int], None] | None = None,
    multiply_add: Callable[[SSAValue, SSAValue, SSAValue], SSAValue] | None = None,
) -> Sequence[SSAValue]:
    """The sum over k of scalars(k)[r] * vectors(k)[v], for each r and then each v.

    `prefetch(k, steps)` is called once for each round of that many steps.
    """
    steps = STEPS_PER_ROUND if Expr.of(depth) % STEPS_PER_ROUND == 0 else 1
    if 0 < (short := Expr.of(depth).constant or 0) < STEPS_PER_ROUND:
        steps = short
    add = multiply_add or b.fma

    def step(k: Expr, sums: Sequence[SSAValue]) -> list[SSAValue]:
        loaded, running = vectors(k), iter(sums)
        splats = (b.splat(scalar, lanes_of(loaded[0])) for scalar in scalars(k))
        return [add(splat, vector, next(running)) for splat in splats for vector in loaded]

    def one_round(n: Expr, sums: Sequence[SSAValue]) -> Sequence[SSAValue]:
        if prefetch is not None:
            prefetch(n * steps, steps)
        return b.fold(steps, sums, lambda k, sums: step(n * steps + k, sums), "step", unroll=True)

    return b.fold(Expr.of(depth) // steps, zeros, one_round)
