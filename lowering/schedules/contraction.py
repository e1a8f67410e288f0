"""The schedule for matrix products.

    for each task: one panel of columns, times one block of rows
        for each tile of rows
            for k: multiply in registers, and prefetch the next panel
            for each row and vector of the tile: epilogue and store

A panel comes from memory once, and from the cache for every further tile.
"""

from xdsl.dialects.builtin import VectorType
from xdsl.ir import SSAValue

from ...dialects.index import Expr, ceil_div, flatten, minimum
from ...dialects.kernel import ContractOp, MapOp
from ..axes import ProductAxes
from .body import KernelFunction
from .tiles import PORTS, multiply, piece_length, tile_height, tile_rows, tile_variants

# Enough tiles to make a panel's trip from memory a small part of a task, and few enough that a
# tall product with few panels still has a task for every thread.
TILES_PER_BLOCK = 48
# Adding n floats one by one loses up to n roundings, so a longer sum is made of partial sums.
LONGEST_SUM = 1024


def schedule_contraction(f: KernelFunction, kernel: MapOp, contract: ContractOp) -> None:
    _Contraction(f, kernel, contract).emit()


class _Contraction:
    def __init__(self, f: KernelFunction, kernel: MapOp, contract: ContractOp) -> None:
        self.f, self.b, self.contract = f, f.b, contract
        self.roles = ProductAxes.of(kernel)
        self.batches, self.rows, self.columns = self.roles.extents
        self.packed, self.layout = f.buffers[contract.rhs.source], contract.rhs.source_type
        _, self.panels, self.depth, width = self.layout.shape

        assert width.constant is not None
        self.width, self.lanes = width.constant, f.target.lanes(self.layout.dtype)
        self.vectors = self.width // self.lanes
        self.height = tile_height(f.target, self.vectors)
        # The sums pass through memory, so that the epilogue is a loop and not a copy for each.
        self.tile = f.b.scratch(contract.result.type, self.height * self.width, "tile")

    def emit(self) -> None:
        b, rows, height = self.b, self.rows, self.height
        block_rows = TILES_PER_BLOCK * height
        grid = self.batches, ceil_div(rows, block_rows), self.panels
        cycles = ceil_div(minimum(rows, block_rows) + 1, PORTS) * self.depth * self.vectors
        with b.tasks(*grid, cycles=cycles) as (batch, block, panel):
            point = self.roles.at(batch) | {self.contract.axes[0]: Expr()}
            start = flatten([self.contract.rhs.index(point)[0], panel, 0, 0], self.layout.shape)
            tiles = ceil_div(piece_length(rows, block, block_rows), height)
            # While a panel is in use, its tiles together walk through the next one.
            pace = b.let(ceil_div(self.width, tiles), self.width + 1)
            with b.loop(tiles, "row_tile") as t:
                first = b.let(block * block_rows + t * height, rows)
                present = Expr.of(height) if rows % height == 0 else minimum(rows - first, height)
                ahead = start + self.depth * (self.width + t * pace)
                for tall in tile_variants(b, present, rows, height):
                    self._multiply(batch, tile_rows(b, first, tall, rows), start, ahead, pace)
                with b.loop(present, "row") as r:
                    self._finish_row(batch, b.let(first + r, rows), panel, r)

    def _multiply(
        self, batch: Expr, rows: list[Expr], start: Expr, ahead: Expr, pace: Expr
    ) -> None:
        b, contract = self.b, self.contract
        across = [b.lanes(v * self.lanes, self.lanes, self.lanes) for v in range(self.vectors)]

        def left(k: Expr) -> list[SSAValue]:
            points = (self.roles.at(batch, row) | {contract.axes[0]: k} for row in rows)
            return [self.f.at(point)[contract.lhs.result] for point in points]

        def right(k: Expr) -> list[SSAValue]:
            b.prefetch(self.packed, ahead + k * pace)
            return [b.load(self.packed, start + k * self.width + v.position, v) for v in across]

        zero = b.constant(0, VectorType(contract.result.type, [self.lanes]))
        slots = [(r * self.width + v.position, v) for r in range(len(rows)) for v in across]
        pieces = ceil_div(self.depth, LONGEST_SUM)
        length = ceil_div(self.depth, pieces).constant or LONGEST_SUM
        if pieces != 1:
            for slot in slots:
                b.store(zero, self.tile, *slot)
        with b.loop(pieces, "piece") as piece:
            first = piece * length
            sums = multiply(
                b,
                piece_length(self.depth, piece, length),
                [zero] * len(slots),
                scalars=lambda k: left(first + k),
                vectors=lambda k: right(first + k),
            )
            for slot, total in zip(slots, sums, strict=True):
                so_far = total if pieces == 1 else b.add(b.load(self.tile, *slot), total)
                b.store(so_far, self.tile, *slot)

    def _finish_row(self, batch: Expr, row: Expr, panel: Expr, tile_row: Expr) -> None:
        present = piece_length(self.columns, panel, self.width, self.lanes)
        for v in self.b.vectors(present, self.lanes, min(self.f.group, self.vectors)):
            total = self.b.load(self.tile, tile_row * self.width + v.position, v)
            body = self.f.at(self.roles.at(batch, row, panel * self.width + v.position), v)
            body.given(self.contract.result, total).store_result()
