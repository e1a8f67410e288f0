"""Which register tiles a target can hold, and the cost model that chooses among them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ....dialects.index import Expr
from ....dialects.kernel import AttentionOp, DotOp, TensorOp
from ....dialects.tensor import DType
from ...target.cpu import Target
from ...target.microkernels import MICROKERNELS, Microkernel
from .errors import require

# Each row needs a general register for its address, and x86 has about this many to spare.
MOST_ROWS = 8
# A load takes a slot from the front end even when a port is free.
CYCLES_PER_LOAD = 0.15
# Stands for a dynamic extent. Every height and width divides it, so no tile wins by luck.
MANY = 840 * 16


def microkernels_for(kernel: TensorOp, target: Target) -> list[Microkernel]:
    """The microkernels that can compute a kernel's product, the fastest first."""
    product = kernel.product
    assert product is not None
    if isinstance(product, DotOp):
        return target.microkernels(*product.factors)
    if isinstance(product, AttentionOp) and product.bf16:
        return target.microkernels(DType.bf16)
    return target.microkernels(product.rhs.source_type.dtype.computed)


def check_tile(name: str, tile: tuple[int, int], kernel: TensorOp, target: Target) -> None:
    """Requires that a microkernel fits the product and the target, and that its tile does."""
    usable = [x.name for x in microkernels_for(kernel, target)]
    require(name in usable, f"on {target.name}, this product's microkernel is one of {usable}")
    model, (height, width) = TileModel(target, MICROKERNELS[name]), tile
    vectors, rest = divmod(width, model.lanes)
    require(not rest, f"a tile's width must be a multiple of {model.lanes}, a vector's lanes")
    require(
        (needed := model.registers(height, vectors)) <= target.vector_registers,
        f"a tile of {height} x {width} needs {needed} vector registers, "
        f"and {target.name} has {target.vector_registers}; make it lower or narrower",
    )


@dataclass(frozen=True)
class TileModel:
    target: Target
    microkernel: Microkernel

    @staticmethod
    def of(kernel: TensorOp, target: Target) -> TileModel:
        return TileModel(target, microkernels_for(kernel, target)[0])

    @property
    def lanes(self) -> int:
        return self.target.lanes(self.microkernel.sums)

    def registers(self, height: int, vectors: int) -> int:
        """The registers that a tile needs: sums, loaded vectors, a broadcast and temporaries."""
        return height * vectors + vectors + 1 + self.microkernel.temporaries

    def tallest(self, vectors: int) -> int:
        free = self.target.vector_registers - self.registers(0, vectors)
        return min(free // vectors, MOST_ROWS)

    def step_cycles(self, height: int, vectors: int) -> float:
        """The cycles for one K step of one tile. Its vectors stream from the second-level cache."""
        target, machine, loads = self.target, self.target.machine, height + vectors
        bound = max(
            height * vectors * target.cycles(self.microkernel),
            loads * machine.passes(target.vector_bytes) / machine.loads_per_cycle,
            vectors * (1 + target.vector_bytes / machine.l2_bytes_per_cycle),
            machine.latency,
        )
        # Narrow products gain up to a tenth from tiles that stream fewer vectors.
        return bound + (loads + vectors * (self.microkernel.depth > 1)) * CYCLES_PER_LOAD

    def panel_cycles(self, rows: Expr, height: int, vectors: int) -> float:
        """The cycles for one K step of all the tiles that cover `rows`."""
        tiles, last = divmod(rows.constant or MANY, height)
        return tiles * self.step_cycles(height, vectors) + (
            last and self.step_cycles(last, vectors)
        )

    def cycles(self, rows: Expr, columns: Expr, tile: tuple[int, int]) -> float:
        """The cycles for one K step of the whole product, padding included."""
        panels = -(-(columns.constant or MANY) // tile[1])
        if rows.constant is None and panels > 1:
            panels += panels % 2  # a single row has only the panels to share among the threads
        return panels * self.panel_cycles(rows, tile[0], tile[1] // self.lanes)

    def best(
        self,
        rows: Expr,
        columns: Expr,
        width: int | None,
        overhead: Callable[[tuple[int, int]], float] = lambda tile: 1,
    ) -> tuple[tuple[int, int], str]:
        """The tile that takes the fewest cycles, and a sentence that says so.

        It is the tallest of its width, unless a lower one leaves no short rest, as 7 does of 49.
        `overhead` gives a factor for what a tile costs outside its steps.
        """
        widths = [width // self.lanes] if width else range(1, self.target.vector_registers // 2)
        most = rows.constant or MOST_ROWS
        tiles = [
            (h, n * self.lanes) for n in widths for h in range(min(self.tallest(n), most), 0, -1)
        ]
        require(tiles, f"panels of {width} columns are too wide for {self.target.name}")
        tile = min(tiles, key=lambda tile: self.cycles(rows, columns, tile) * overhead(tile))
        vectors = (rows.constant or MANY) * (columns.constant or MANY) / self.lanes
        share = vectors * self.target.cycles(self.microkernel) / self.cycles(rows, columns, tile)
        return tile, (
            f"of {len(tiles)} tiles{' that fit its panels' if width else ''}, "
            f"{tile[0]} x {tile[1]} takes the fewest cycles, "
            f"at {share:.0%} of the peak of {self.microkernel.name}"
        )
