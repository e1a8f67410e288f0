"""The schedule for matrix products. blocking.py and tiles.py choose the sizes.

    for each run of tasks: one block of rows, times some panels of columns
        for each piece of the depth
            for each panel of the run
                for each tile of the block's rows
                    for k: multiply in registers, and prefetch the next panel's piece
                    after the last piece, for each row of the tile: epilogue and store

A panel's piece comes from memory once, and from the cache for every further tile.
"""

from dataclasses import dataclass

from xdsl.dialects.builtin import VectorType
from xdsl.ir import SSAValue

from ...dialects.index import Expr, at_most, ceil_div, flatten, maximum, minimum
from ...dialects.kernel import ContractOp, MapOp
from ..axes import ProductAxes
from ..target import CACHE_LINE
from .blocking import Blocking
from .body import KernelFunction
from .tiles import (
    PORTS,
    STEPS_PER_ROUND,
    multiply,
    piece_length,
    tile_height,
    tile_rows,
    tile_variants,
)

# With dynamic rows, the prefetches keep up if there are this many tiles.
FEW_TILES = 3


def schedule_contraction(f: KernelFunction, kernel: MapOp, contract: ContractOp) -> None:
    _Contraction(f, kernel, contract).emit()


@dataclass(frozen=True)
class _Piece:
    """A piece of one panel."""

    batch: Expr
    panel: Expr
    number: Expr
    depth: Expr
    offset: Expr
    """Where it starts in the packed factor."""


@dataclass(frozen=True)
class _Prefetch:
    """While a piece is in use, its tiles together walk through the next one."""

    offset: Expr
    pace: Expr


class _Contraction:
    def __init__(self, f: KernelFunction, kernel: MapOp, contract: ContractOp) -> None:
        self.f, self.b, self.contract = f, f.b, contract
        self.roles = ProductAxes.of(kernel)
        self.batches, self.rows, self.columns = self.roles.extents
        self.packed, self.layout = f.buffers[contract.rhs.source], contract.rhs.source_type
        _, self.panels, self.depth, width = self.layout.shape

        assert width.constant is not None
        dtype = self.layout.dtype
        self.width, self.lanes = width.constant, f.target.lanes(dtype)
        self.vectors = self.width // self.lanes
        self.line = CACHE_LINE // dtype.numpy.itemsize
        self.height = tile_height(f.target, self.vectors)
        self.cut = Blocking.of(f.target, dtype, self.rows, self.depth, self.height, self.width)
        self.pieces = maximum(ceil_div(self.depth, self.cut.piece_depth), 1)
        # The sums pass through memory, so that the epilogue is a loop and not a copy for each.
        kept = self.height if self.pieces == 1 else self.cut.run_panels * self.cut.most_block_rows
        self.sums = f.b.scratch(contract.result.type, kept * self.width, "sums")

    def emit(self) -> None:
        b, rows, cut = self.b, self.rows, self.cut
        grid = self.batches, ceil_div(rows, cut.block_rows), self.panels
        cycles = ceil_div(minimum(rows, cut.block_rows) + 1, PORTS) * self.depth * self.vectors
        most_tiles = ceil_div(minimum(rows, cut.block_rows), self.height)
        pace = b.let(ceil_div(self.width, most_tiles), self.width + 1)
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
                    ahead = self._prefetch(following, t, pace, piece.depth)
                    self._tile(piece, b.let(first_row + t * self.height, rows), sums, ahead)

    def _piece(self, batch: Expr, panel: Expr, number: Expr) -> _Piece:
        point = self.roles.at(batch) | {self.contract.axes[0]: Expr()}
        index = [self.contract.rhs.index(point)[0], panel, number * self.cut.piece_depth, 0]
        depth = piece_length(self.depth, number, self.cut.piece_depth, STEPS_PER_ROUND)
        if not at_most(1, self.depth):
            depth = minimum(depth, self.depth)
        return _Piece(batch, panel, number, depth, flatten(index, self.layout.shape))

    def _following(self, batch: Expr, first: Expr, panels: Expr, n: Expr, number: Expr) -> _Piece:
        """The loops over panels, pieces and runs count on like the digits of a number."""
        carry, n = divmod(n + 1, panels)
        carry, number = divmod(number + carry, self.pieces)
        return self._piece(batch, (first + carry * panels + n) % self.panels, number)

    def _prefetch(self, piece: _Piece, tile: Expr, pace: Expr, steps: Expr) -> _Prefetch:
        """It stays inside the factor: on a page that is not mapped, each try walks the tables."""
        end = self.layout.elements
        offset = minimum(piece.offset + tile * pace * steps, end - pace * steps)
        return _Prefetch(self.b.let(offset, end), pace)

    def _tile(self, piece: _Piece, first: Expr, sums: Expr, ahead: _Prefetch) -> None:
        b, rows, height = self.b, self.rows, self.height
        present = Expr.of(height) if rows % height == 0 else minimum(rows - first, height)
        for tall in tile_variants(b, present, rows, height):
            self._multiply(piece, tile_rows(b, first, tall, rows), sums, ahead)
        is_last = (piece.number + 1) // self.pieces
        with b.loop(present * is_last, "row") as r:
            self._finish_row(piece, b.let(first + r, rows), sums + r * self.width)

    def _multiply(self, piece: _Piece, rows: list[Expr], sums: Expr, ahead: _Prefetch) -> None:
        b, contract, first = self.b, self.contract, piece.number * self.cut.piece_depth
        across = [b.lanes(v * self.lanes, self.lanes, self.lanes) for v in range(self.vectors)]

        def left(k: Expr) -> list[SSAValue]:
            along = {contract.axes[0]: first + k}
            points = (self.roles.at(piece.batch, row) | along for row in rows)
            return [self.f.at(point)[contract.lhs.result] for point in points]

        def right(k: Expr) -> list[SSAValue]:
            start = piece.offset + k * self.width
            return [b.load(self.packed, start + v.position, v) for v in across]

        def prefetch(k: Expr, steps: int) -> None:
            pace = ahead.pace.constant or -(-self.width // FEW_TILES)
            for line in range(0, steps * pace, self.line):
                b.prefetch(self.packed, ahead.offset + k * ahead.pace + line)

        zero = b.constant(0, VectorType(contract.result.type, [self.lanes]))
        slots = [(sums + r * self.width + v.position, v) for r in range(len(rows)) for v in across]
        if self.pieces != 1:
            with b.when(b.compare("eq", b.index(piece.number), 0)):
                for slot in slots:
                    b.store(zero, self.sums, *slot)
        totals = multiply(b, piece.depth, [zero] * len(slots), left, right, prefetch)
        for slot, total in zip(slots, totals, strict=True):
            so_far = total if self.pieces == 1 else b.add(b.load(self.sums, *slot), total)
            b.store(so_far, self.sums, *slot)

    def _finish_row(self, piece: _Piece, row: Expr, sums: Expr) -> None:
        present = piece_length(self.columns, piece.panel, self.width, self.lanes)
        for v in self.b.vectors(present, self.lanes, min(self.f.group, self.vectors)):
            total = self.b.load(self.sums, sums + v.position, v)
            column = piece.panel * self.width + v.position
            body = self.f.at(self.roles.at(piece.batch, row, column), v)
            body.given(self.contract.result, total).store_result()
