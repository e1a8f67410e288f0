"""The schedule for products and convolutions: its parameters. gemm.py emits the loops."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

from .....dialects.index import Expr, Shape, at_most, ceil_div, maximum, minimum, product
from .....dialects.kernel import ContractOp, DotOp, TensorOp
from .....dialects.tensor import DType
from ....kernel.axes import ProductAxes, is_depthwise
from ....target.cpu import Target
from ....target.microkernels import MICROKERNELS
from ...tasks import TASKS_PER_THREAD, Tasks, scaled, task_size
from ..errors import require
from ..function import KernelFunction
from ..prefetch import MOST_STREAMS, is_from_memory
from ..schedule import Packing, Schedule
from ..tile_sizes import TileModel, check_tile
from ..tiles import UNROLLED_STEPS, TileDriver
from .blocking import Blocking, choose_blocks
from .gemm import Gemm
from .narrow_gemm import NarrowGemm
from .right_factor import unit_of

# With several K blocks, the sums pass through memory and the rows are read for each N block.
K_SPLIT_COST = 0.02
# An odd task leaves the other threads idle. One thread loses nothing by it, so it counts in part.
ODD_TASK_COST = 0.75


@dataclass(frozen=True, kw_only=True)
class Contraction(Schedule):
    """A task is some rows of one panel: an M block, or fewer if threads would be idle."""

    name = "contraction"
    quantises = True

    microkernel: str
    tile: tuple[int, int]
    """Rows and columns."""
    block: tuple[int, int, int]
    """Rows, columns and steps of the microkernel: M, N and K."""
    streams: int
    """At most at how many places at once a tile of one row reads its panel."""
    tasks_per_thread: int = TASKS_PER_THREAD

    @classmethod
    def applies_to(cls, kernel: TensorOp) -> bool:
        if isinstance(contract := kernel.product, ContractOp):
            return not contract.tiled and not is_depthwise(kernel)
        return isinstance(contract, DotOp)

    @classmethod
    def select(cls, kernel: TensorOp, target: Target, width: int | None) -> tuple[Self, str]:
        batches, rows, columns = ProductAxes.of(kernel).extents
        model, blocks = TileModel.of(kernel, target), block_chooser(kernel, target)

        def splits_k(tile: tuple[int, int]) -> bool:
            return not at_most(product(_steps_of(kernel)), blocks(tile)[2])

        def overhead(tile: tuple[int, int]) -> float:
            grid = batches, ceil_div(rows, blocks(tile)[0]), ceil_div(columns, tile[1])
            tasks = product(grid).constant or 0
            idle = tasks % 2 / tasks if tasks > TASKS_PER_THREAD else 0  # fewer are split further
            return (1 + K_SPLIT_COST * splits_k(tile)) * (1 + ODD_TASK_COST * idle)

        if (group := _group_stored(kernel)) and (width or 1) % group:
            width = group
        tile, why = model.best(rows, columns, width, overhead)
        if splits_k(tile):
            why += f"; K blocks of {blocks(tile)[2]} keep the sums short and the rows in the cache"
        streams, name = _choose_streams(kernel, model, tile), model.microkernel.name
        return cls(microkernel=name, tile=tile, block=blocks(tile), streams=streams), why

    def check(self, kernel: TensorOp, target: Target) -> None:
        check_tile(self.microkernel, self.tile, kernel, target)
        k, contract = self.block[2], _product_of(kernel)
        unit = _block_unit(kernel)
        require(k % unit == 0, f"a K block is a multiple of {unit} steps")
        if isinstance(contract, DotOp) and contract.has_groups:
            group = _steps_of(kernel)[-1]
            require(at_most(group, k), f"a K block must hold the {group} steps that share a scale")
        if group := _group_stored(kernel):
            is_last = ProductAxes.of(kernel).columns[-1:] == [kernel.axes[-1]]
            require(is_last and self.tile[1] % group == 0, "a tile must store whole groups")

    def packing(self, kernel: TensorOp, target: Target) -> Packing:
        return Packing(ProductAxes.of(kernel), self.tile[1])

    def tasks(self, kernel: TensorOp, target: Target) -> Tasks:
        (batches, rows, columns), width = ProductAxes.of(kernel).extents, self.tile[1]
        task_rows, microkernel = self._task_rows(kernel), MICROKERNELS[self.microkernel]
        each = scaled(minimum(rows, task_rows) + 1, target.cycles(microkernel))
        if is_from_memory(_product_of(kernel).rhs.source_type, target):
            each = maximum(each, int(target.vector_bytes / target.machine.core_bytes_per_cycle))
        cycles = each * product(_steps_of(kernel)) * (width // target.lanes(microkernel.sums))
        return Tasks((batches, ceil_div(rows, task_rows), ceil_div(columns, width)), cycles)

    def emit(self, f: KernelFunction) -> None:
        kernel, (height, width) = f.tensor, self.tile
        lanes = f.target.lanes(MICROKERNELS[self.microkernel].sums)
        driver = TileDriver.of(f.b, self.microkernel, height, lanes)
        loops = NarrowGemm if isinstance(kernel.product, DotOp) else Gemm
        steps, blocks = _steps_of(kernel), self._blocks(kernel)
        gemm = loops(f, _product_of(kernel), steps, driver, width, blocks, self.streams)
        gemm.emit(self._task_rows(kernel))

    def _blocks(self, kernel: TensorOp) -> Blocking:
        rows = ProductAxes.of(kernel).extents[1]
        return Blocking.of(rows, _steps_of(kernel), self.tile, self.block)

    def _task_rows(self, kernel: TensorOp) -> Expr:
        (batches, rows, columns), (height, width) = ProductAxes.of(kernel).extents, self.tile
        tiles = batches * ceil_div(rows, height) * ceil_div(columns, width)
        most = self._blocks(kernel).block_rows // height
        return task_size(tiles, most, self.tasks_per_thread) * height


def block_chooser(
    kernel: TensorOp, target: Target
) -> Callable[[tuple[int, int]], tuple[int, int, int]]:
    """A function that gives the blocks that suit each tile."""
    model, rows = TileModel.of(kernel, target), ProductAxes.of(kernel).extents[1]
    contract, steps = _product_of(kernel), _steps_of(kernel)
    itemsize = 4 if isinstance(contract, DotOp) else contract.rhs.source_type.dtype.numpy.itemsize
    return partial(choose_blocks, target, model.lanes, itemsize, rows, steps, _block_unit(kernel))


def _group_stored(kernel: TensorOp) -> int | None:
    return kernel.extents[-1].constant if kernel.result.type.dtype.is_quantised else None


def _block_unit(kernel: TensorOp) -> int:
    return max(UNROLLED_STEPS, unit_of(_product_of(kernel)))


def _choose_streams(kernel: TensorOp, model: TileModel, tile: tuple[int, int]) -> int:
    """Large weights need streams for the memory's sake, and a lone row to hide the latency."""
    target, rows = model.target, ProductAxes.of(kernel).extents[1]
    if rows.constant is not None and (rows - 1) % tile[0] != 0:
        return 1  # no tile has one row
    if is_from_memory(weight := _product_of(kernel).rhs.source_type, target):
        panel = product(_product_of(kernel).extents) * tile[1] * weight.dtype.bits // 8
        is_short = at_most(panel, MOST_STREAMS * target.machine.shortest_stream_bytes)
        # One stream runs on through all panels. Short ones end before the prefetcher has caught up.
        return 1 if is_short or weight.dtype is DType.u4 else MOST_STREAMS
    sums = target.machine.latency / target.cycles(model.microkernel)
    return math.ceil(sums * model.lanes / tile[1]) if rows == 1 else 1


def _product_of(kernel: TensorOp) -> ContractOp | DotOp:
    assert isinstance(kernel.product, ContractOp | DotOp)
    return kernel.product


def _steps_of(kernel: TensorOp) -> Shape:
    """The microkernel's steps along each of the product's own axes."""
    *taps, depth = (contract := _product_of(kernel)).extents
    return *taps, depth // contract.per_word if isinstance(contract, DotOp) else depth
