"""The schedule for attention: its parameters. blockwise_loops.py emits the loops."""

from dataclasses import dataclass
from typing import Self

from .....dialects.index import Expr, at_most, ceil_div
from .....dialects.kernel import AttentionOp, TensorOp
from ....kernel.axes import ProductAxes
from ....target.cpu import Target
from ....target.microkernels import MICROKERNELS
from ...tasks import Tasks, scaled
from ..errors import require
from ..function import KernelFunction
from ..schedule import Schedule
from ..tile_sizes import TileModel, check_tile
from .bf16_loops import Bf16BlockwiseLoops
from .blockwise_loops import BlockwiseLoops, attention_of

# A block's scores stay in the first-level cache, and more keys than these save next to nothing.
CACHE_SHARE, MOST_KEYS = 0.75, 144
# Two registers of queries fill the multiply-add ports. More would be padding in short sequences.
REGISTERS_PER_ROW = 2
# For the dot products of bfloat16, a task packs its keys and values. A tile of 4 x 4 registers
# lets more queries share that cost.
PACKED_TILE, PACKED_KEYS = (4, 4), 128


@dataclass(frozen=True, kw_only=True)
class Attention(Schedule):
    """The blockwise attention schedule. A task is one head, for one tile's width of queries."""

    name = "attention"

    microkernel: str
    tile: tuple[int, int]
    """The register tile: keys, or features of the values, in height, and queries in width."""
    block: int
    """The number of keys that the softmax takes at once."""

    @classmethod
    def applies_to(cls, kernel: TensorOp) -> bool:
        return isinstance(kernel.product, AttentionOp)

    @classmethod
    def select(cls, kernel: TensorOp, target: Target, width: int | None) -> tuple[Self, str] | None:
        model, queries = TileModel.of(kernel, target), ProductAxes.of(kernel).extents[1]
        registers = 1 if at_most(queries, model.lanes) else REGISTERS_PER_ROW
        height, row_bytes = model.tallest(registers), registers * target.vector_bytes
        keys = min(int(CACHE_SHARE * target.machine.l1_share / row_bytes), MOST_KEYS)
        why = "each lane is a query, and the scores of {} keys stay in the first-level cache"
        if attention_of(kernel).bf16 and _suits(*PACKED_TILE, queries, model):
            (height, registers), keys = PACKED_TILE, PACKED_KEYS
            why = "each lane is a query, and a wide tile of them shares the packing of {} keys"
        block, tile = max(keys // height, 1) * height, (height, registers * model.lanes)
        return cls(microkernel=model.microkernel.name, tile=tile, block=block), why.format(block)

    def check(self, kernel: TensorOp, target: Target) -> None:
        check_tile(self.microkernel, self.tile, kernel, target)
        require(self.block % self.tile[0] == 0, "block must be a multiple of the tile's height")

    def tasks(self, kernel: TensorOp, target: Target) -> Tasks:
        attention, (heads, queries, features) = attention_of(kernel), ProductAxes.of(kernel).extents
        registers = self.tile[1] // target.lanes(attention.rhs.source_type.dtype)
        depth = MICROKERNELS[self.microkernel].depth
        steps = ceil_div(attention.similarity.extents[0] + features, depth) * registers
        cycles = attention.extents[0] * scaled(steps, target.cycles())
        return Tasks((heads, ceil_div(queries, self.tile[1])), cycles)

    def emit(self, f: KernelFunction) -> None:
        loops = Bf16BlockwiseLoops if attention_of(f.tensor).bf16 else BlockwiseLoops
        loops(f, self.microkernel, self.tile, self.block).emit()


def _suits(height: int, registers: int, queries: Expr, model: TileModel) -> bool:
    """Whether a tile fits in the registers, and pads the queries no more than the usual one."""
    wide, usual = (n * model.lanes for n in (registers, REGISTERS_PER_ROW))
    fits = model.tallest(registers) >= height
    return fits and ceil_div(queries, wide) * wide == ceil_div(queries, usual) * usual
