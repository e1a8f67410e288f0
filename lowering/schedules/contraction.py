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

# Tiles in a block of rows. More would spread a panel's trip from memory no thinner in practice,
# and would leave tall products with few panels too few tasks.
TILES_PER_BLOCK = 48


def schedule_contraction(f: KernelFunction, kernel: MapOp, contract: ContractOp) -> None:
    b, roles, packed = f.b, ProductAxes.of(kernel), contract.rhs.source
    batches, rows, columns = roles.extents
    layout = contract.rhs.source_type
    _, panels, depth, panel_width = layout.shape
    width, lanes = panel_width.constant or 0, f.target.lanes(layout.dtype)
    vectors = width // lanes
    height = tile_height(f.target, vectors)
    block_rows = TILES_PER_BLOCK * height
    cycles = ceil_div(minimum(rows, block_rows) + 1, PORTS) * depth * vectors

    tile = b.scratch(contract.result.type, height * width, "tile")
    zero = b.constant(0, VectorType(contract.result.type, [lanes]))
    across = [b.lanes(v * lanes, lanes, lanes) for v in range(vectors)]

    with b.tasks(batches, ceil_div(rows, block_rows), panels, cycles=cycles) as (
        batch,
        block,
        panel,
    ):
        start = flatten([batch, panel, 0, 0], layout.shape)
        tiles = ceil_div(piece_length(rows, block, block_rows), height)
        # While a panel is in use, its tiles together walk through the next one.
        stride = b.let(ceil_div(width, tiles), width + 1)

        with b.loop(tiles, "row_tile") as t:
            first = b.let(block * block_rows + t * height, rows)
            present = Expr.of(height) if rows % height == 0 else minimum(rows - first, height)

            def right(k: Expr) -> list[SSAValue]:
                b.prefetch(f.buffers[packed], start + depth * width + (t * depth + k) * stride)
                return [
                    b.load(f.buffers[packed], start + k * width + v.position, v) for v in across
                ]

            for tall in tile_variants(b, present, rows, height):
                points = [roles.at(batch, row) for row in tile_rows(b, first, tall, rows)]

                def left(k: Expr) -> list[SSAValue]:
                    return [f.at(p | {contract.axes[0]: k})[contract.lhs.result] for p in points]

                # Through memory, so that the epilogue is emitted once and not for each register.
                for r, sums in enumerate(
                    multiply(b, depth, [[zero] * vectors] * tall, left, right)
                ):
                    for v, total in zip(across, sums, strict=True):
                        b.store(total, tile, r * width + v.position, v)

            with b.loop(present, "row") as r:
                row = b.let(first + r, rows)
                for v in b.vectors(
                    piece_length(columns, panel, width, lanes), lanes, min(f.group, vectors)
                ):
                    body = f.at(roles.at(batch, row, panel * width + v.position), v)
                    body.given(
                        contract.result, b.load(tile, r * width + v.position, v)
                    ).store_result()
