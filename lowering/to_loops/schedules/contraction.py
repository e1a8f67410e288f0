"""The schedule for products and convolutions. blocking.py and tiles.py choose the sizes.

    for each run of tasks: one block of rows, times some panels of columns
        for each piece of the depth
            for each panel of the run
                for each tile of the block's rows
                    prefetch what the epilogue needs of large tensors
                    for each tap of a convolution's window: find each row's pixel, or zeros
                        for k: multiply in registers, and prefetch the next panel's piece
                    after the last piece, for each row of the tile: epilogue and store

A panel's piece comes from memory once, and from the cache for every further tile. A tile
of one row only waits for memory, so it reads the piece at several places at once instead.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import TypeAlias

from xdsl.dialects.builtin import VectorType
from xdsl.ir import SSAValue

from ....dialects.index import (
    Expr,
    Shape,
    at_most,
    ceil_div,
    flatten,
    lies_within,
    maximum,
    minimum,
    product,
)
from ....dialects.kernel import ContractOp, DotOp, LoadOp
from ....dialects.tensor import TensorType
from ...kernel.axes import Axes, Point, ProductAxes, extent_of, unflatten
from .blocking import Blocking
from .body import KernelFunction
from .prefetch import Prefetch, large_accesses, prefetch_accesses
from .streams import BYTES_PER_CYCLE, count_streams, is_from_memory, multiply_streams
from .tiles import (
    PORTS,
    STEPS_PER_ROUND,
    choose_height,
    multiply,
    piece_length,
    tile_rows,
    tile_variants,
)

# Among this many tiles, the last may overlap the one before. That saves the code for a lower one.
MANY_TILES = 32
# Up to this depth the epilogue weighs enough to be unrolled, which keeps the sums in registers.
SHALLOW = 192
# Up to this one a window's taps are unrolled too, which turns their addresses into constants.
SMALL_WINDOW = 32
# Many tiles find weights as few as this in the first-level cache, and need no prefetch.
FEW_WEIGHTS = 8192

Run: TypeAlias = Callable[..., Sequence[SSAValue]]
Vectors: TypeAlias = Callable[[Expr], Sequence[SSAValue]]


def schedule_contraction(f: KernelFunction, contract: ContractOp) -> None:
    Contraction(f, contract, contract.extents, contract.rhs.source_type).emit()


@dataclass(frozen=True)
class _Piece:
    """A piece of one panel: `depth` steps along the last axis, for each of some taps."""

    batch: Expr
    panel: Expr
    number: Expr
    first_tap: Expr
    taps: Expr
    first: Expr
    depth: Expr
    offset: Expr
    """Where it starts in the packed factor."""


class Contraction:
    def __init__(
        self, f: KernelFunction, contract: ContractOp | DotOp, extents: Shape, layout: TensorType
    ) -> None:
        """`extents` counts the steps along the product's axes, and `layout` has one for each."""
        self.f, self.b, self.contract = f, f.b, contract
        self.roles = ProductAxes.of(f.kernel)
        self.batches, self.rows, self.columns = self.roles.extents
        self.left, self.packed = map(self.buffer_of, (contract.lhs, contract.rhs))
        self.layout, self.taps, self.depth = layout, product(extents[:-1]), extents[-1]
        _, self.panels, _, width = self.layout.shape

        assert width.constant is not None
        dtype = self.layout.dtype
        self.width, self.lanes = width.constant, f.target.lanes(dtype)
        self.vectors = self.width // self.lanes
        self.height = choose_height(f.target, self.vectors, self.rows)
        self.cut = cut = Blocking.of(f.target, dtype, self.rows, extents, self.height, self.width)
        self.pieces_of_a_tap = maximum(ceil_div(self.depth, cut.piece_depth), 1)
        self.pieces = maximum(ceil_div(self.taps, cut.piece_taps), 1) * self.pieces_of_a_tap
        # The sums pass through memory, so that the epilogue is a loop and not a copy for each.
        kept = self.height if self.pieces == 1 else cut.run_panels * cut.most_block_rows
        self.sums = f.b.scratch(contract.result.type, kept * self.width, "sums")
        self.zeros = self._zeros()
        tiles = ceil_div(minimum(self.rows, cut.block_rows), self.height)
        self.prefetch = Prefetch.of(f.b, self.packed, self.layout, tiles)
        self.has_many_tiles = at_most(MANY_TILES * self.height, self.rows.constant or 0)
        self.is_shallow = f.group == 1 and at_most(self.taps * self.depth, SHALLOW)
        self.streamed = large_accesses(f, self.roles.columns[-1:])

    def buffer_of(self, factor: LoadOp) -> SSAValue:
        return self.f.buffers[factor.source]

    def _zeros(self) -> SSAValue | None:
        """What a row reads in the padding, if that takes whole runs along the last axis."""
        axes, lhs = Axes(), self.contract.lhs
        index, k = lhs.index(axes), axes[self.contract.axes[-1]]
        unproved = [index[n] for n in lhs.unproved(index)]
        if (
            not unproved
            or axes.offset(lhs).stride(k) != 1
            or any(x.depends_on(k) for x in unproved)
        ):
            return None
        return self.b.zeros(self.left, self.cut.piece_depth, self.lanes)

    def emit(self) -> None:
        b, rows, cut = self.b, self.rows, self.cut
        grid = self.batches, ceil_div(rows, cut.block_rows), self.panels
        each = ceil_div(minimum(rows, cut.block_rows) + 1, PORTS)
        if is_from_memory(self.layout):
            each = maximum(each, self.f.target.vector_bytes // BYTES_PER_CYCLE)
        cycles = each * self.taps * self.depth * self.vectors
        with b.runs_of_tasks(*grid, most=cut.run_panels, cycles=cycles) as run:
            batch, block, first_panel, panels = run
            first_row = b.let(block * cut.block_rows, rows)
            tiles = ceil_div(minimum(rows - first_row, cut.block_rows), self.height)
            with b.loop(self.pieces, "piece") as number, b.loop(panels, "panel") as n:
                piece = self._piece(batch, b.let(first_panel + n, self.panels), number)
                following = self._following(batch, first_panel, panels, n, number)
                with b.loop(tiles, "row_tile") as t:
                    place = n * cut.most_block_rows + t * self.height
                    sums = Expr() if self.pieces == 1 else place * self.width
                    ahead = self.prefetch.start(following.offset, t, piece.taps * piece.depth)
                    self._tile(piece, b.let(first_row + t * self.height, rows), sums, ahead)

    def _piece(self, batch: Expr, panel: Expr, number: Expr) -> _Piece:
        cut, (group, part) = self.cut, divmod(number, self.pieces_of_a_tap)
        first_tap, first = group * cut.piece_taps, part * cut.piece_depth
        point = self.roles.at(batch) | dict.fromkeys(self.contract.axes, Expr())
        index = [self.contract.rhs.index(point)[0], panel, first_tap * self.depth + first, 0]
        taps = piece_length(self.taps, group, cut.piece_taps)
        depth = piece_length(self.depth, part, cut.piece_depth, STEPS_PER_ROUND)
        if not at_most(1, self.depth):
            depth = minimum(depth, self.depth)
        offset = flatten(index, self.layout.shape)
        return _Piece(batch, panel, number, first_tap, taps, first, depth, offset)

    def _following(self, batch: Expr, first: Expr, panels: Expr, n: Expr, number: Expr) -> _Piece:
        """The loops over panels, pieces and runs count on like the digits of a number."""
        carry, n = divmod(n + 1, panels)
        carry, number = divmod(number + carry, self.pieces)
        return self._piece(batch, (first + carry * panels + n) % self.panels, number)

    def _tile(self, piece: _Piece, first: Expr, sums: Expr, ahead: Expr) -> None:
        b, rows, height = self.b, self.rows, self.height
        present = Expr.of(height) if rows % height == 0 else minimum(rows - first, height)
        is_last = (piece.number + 1) // self.pieces
        if self.streamed:
            with b.loop(present * is_last, "row") as r:
                start = self.roles.at(piece.batch, b.let(first + r, rows), piece.panel * self.width)
                prefetch_accesses(self.f.at(start), self.streamed, self.width)
        if self.has_many_tiles:
            first, present = b.let(minimum(first, rows - height), rows - height + 1), height
            self._multiply(piece, [first + r for r in range(height)], sums, ahead)
        else:
            for tall in tile_variants(b, present, rows, height):
                self._multiply(piece, tile_rows(b, first, tall, rows), sums, ahead)
        with b.loop(present * is_last, "row", unroll=self.is_shallow) as r:
            row = first + r if lies_within(first + r, rows) else b.let(first + r, rows)
            self._finish_row(piece, row, sums + r * self.width)

    def _multiply(self, piece: _Piece, rows: list[Expr], sums: Expr, ahead: Expr) -> None:
        b, points = self.b, [self.roles.at(piece.batch, row) for row in rows]
        if self.taps != 1:
            points = list(map(self._computed_once, points))
        zero = b.constant(0, VectorType(self.contract.result.type, [self.lanes]))
        across = [b.lanes(v * self.lanes, self.lanes, self.lanes) for v in range(self.vectors)]
        slots = [(sums + r * self.width + v.position, v) for r in range(len(rows)) for v in across]
        if self.pieces != 1:
            with b.when(b.compare("eq", b.index(piece.number), 0)):
                for slot in slots:
                    b.store(zero, self.sums, *slot)

        def right(step: Expr) -> list[SSAValue]:
            return [
                b.load(self.packed, piece.offset + step * self.width + v.position, v)
                for v in across
            ]

        streams = count_streams(self.f.target, self.vectors, piece.taps, piece.depth)
        if len(rows) == 1 and streams > 1 and is_from_memory(self.layout):
            totals = self._one_row(piece, points[0], right, zero, streams)
        else:
            totals = self._rows(piece, points, right, zero, ahead)
        for slot, total in zip(slots, totals, strict=True):
            so_far = total if self.pieces == 1 else b.add(b.load(self.sums, *slot), total)
            b.store(so_far, self.sums, *slot)

    def _rows(
        self, piece: _Piece, rows: list[Point], right: Vectors, zero: SSAValue, ahead: Expr
    ) -> Sequence[SSAValue]:
        is_cached = self.has_many_tiles and at_most(self.layout.elements, FEW_WEIGHTS)

        def one_tap(tap: Expr, totals: Sequence[SSAValue]) -> Sequence[SSAValue]:
            window, done = self._window(piece, tap), tap * piece.depth
            starts = [point | window for point in rows]
            readers = [self.reader(point, piece.first) for point in starts]

            def prefetch(k: Expr, steps: int) -> None:
                if not is_cached:
                    self.prefetch.emit(ahead, done + k, steps)

            run = partial(
                multiply,
                self.b,
                piece.depth,
                scalars=lambda k: [read(k) for read in readers],
                vectors=lambda k: right(done + k),
                prefetch=prefetch,
            )
            return self.add_tap(starts, totals, run)

        is_short = at_most(self.taps * self.depth, SMALL_WINDOW)
        zeros = [zero] * len(rows) * self.vectors
        return self.b.fold(piece.taps, zeros, one_tap, "tap", unroll=is_short)

    def _one_row(
        self, piece: _Piece, row: Point, right: Vectors, zero: SSAValue, streams: int
    ) -> Sequence[SSAValue]:
        """Each stream has sums of its own, over its share of the taps, or else of the only one."""
        b, is_by_taps = self.b, piece.taps != 1
        taps = piece.taps // streams if is_by_taps else piece.taps
        depth = piece.depth if is_by_taps else piece.depth // streams

        def one_tap(tap: Expr, totals: Sequence[SSAValue]) -> Sequence[SSAValue]:
            places = [
                (tap + n * taps, Expr()) if is_by_taps else (tap, n * depth) for n in range(streams)
            ]
            starts = [row | self._window(piece, tap) for tap, _ in places]
            factors = [
                (self.reader(start, piece.first + first), tap * piece.depth + first)
                for start, (tap, first) in zip(starts, places, strict=True)
            ]

            def step(k: Expr) -> list[tuple[SSAValue, Sequence[SSAValue]]]:
                return [(read(k), right(done + k)) for read, done in factors]

            return self.add_tap(starts, totals, partial(multiply_streams, b, depth, step=step))

        parts = b.fold(taps, [zero] * streams * self.vectors, one_tap, "tap")
        return [reduce(b.add, parts[v :: self.vectors]) for v in range(self.vectors)]

    def _window(self, piece: _Piece, tap: Expr) -> Point:
        position = self.b.let(piece.first_tap + tap, self.taps)
        return self._computed_once(unflatten(position, self.contract.axes[:-1]))

    def add_tap(
        self, rows: Sequence[Point], totals: Sequence[SSAValue], run: Run
    ) -> Sequence[SSAValue]:
        """`run` adds one tap's products to the sums that it is given."""
        return run(totals)

    def _computed_once(self, point: Point) -> Point:
        return {axis: self.b.let(at, extent_of(axis)) for axis, at in point.items()}

    def reader(self, point: Point, first: Expr) -> Callable[[Expr], SSAValue]:
        """Gives one row's left factor at each step from `first`."""
        lhs, axis = self.contract.lhs, self.contract.axes[-1]
        index = lhs.index(self.f.at(point | {axis: first}).point)
        if self.zeros is None or not lhs.unproved(index):
            return lambda k: self.f.at(point | {axis: first + k})[lhs.result]
        return self.reader_at(index, lhs.source_type.shape)

    def reader_at(self, index: Shape, shape: Shape) -> Callable[[Expr], SSAValue]:
        """For a left factor whose steps lie side by side."""
        b, unproved = self.b, self.contract.lhs.unproved(index)
        if self.zeros is None or not unproved:
            return lambda k: b.load(self.left, flatten(index, shape) + k)
        inside = b.is_inside(index, shape, unproved)
        buffer = b.select(inside, self.left, self.zeros)
        start = b.bind(b.select(inside, b.index(flatten(index, shape)), 0), product(shape))
        return lambda k: b.load(buffer, start + k)

    def _finish_row(self, piece: _Piece, row: Expr, sums: Expr) -> None:
        present = piece_length(self.columns, piece.panel, self.width, self.lanes)
        for v in self.b.vectors(
            present, self.lanes, min(self.f.group, self.vectors), self.is_shallow
        ):
            total = self.b.load(self.sums, sums + v.position, v)
            column = piece.panel * self.width + v.position
            body = self.f.at(self.roles.at(piece.batch, row, column), v)
            body.given(self.contract.result, total).store_result()
