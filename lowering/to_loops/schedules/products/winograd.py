"""The schedule for a Winograd convolution: its parameters. winograd_loops.py has the loops."""

from dataclasses import dataclass
from typing import Self

from .....dialects.index import Expr, ceil_div, minimum
from .....dialects.kernel import ContractOp, TensorOp
from ....kernel.axes import ProductAxes
from ....kernel.winograd.tiling import Tiling
from ....target.cpu import Target
from ...tasks import TASKS_PER_THREAD, Tasks, scaled, task_size
from ..function import KernelFunction
from ..schedule import Packing, Schedule
from ..tile_sizes import TileModel, check_tile
from ..tiles import TileDriver
from .winograd_lines import LineLoops
from .winograd_squares import SquareLoops


@dataclass(frozen=True, kw_only=True)
class Winograd(Schedule):
    """The Winograd schedule. A task is one panel for a block of the image's tiles.

    It takes fewer tiles if threads would be idle.
    """

    name = "winograd"

    microkernel: str
    tile: tuple[int, int]
    """The register tile. Each of its rows is a tile of the image."""
    block: int
    """The number of the image's tiles that are transformed together."""
    tasks_per_thread: int = TASKS_PER_THREAD

    @classmethod
    def applies_to(cls, kernel: TensorOp) -> bool:
        return isinstance(kernel.product, ContractOp) and bool(kernel.product.tiled)

    @classmethod
    def select(cls, kernel: TensorOp, target: Target, width: int | None) -> tuple[Self, str]:
        model, tiling = TileModel.of(kernel, target), Tiling.of(kernel)
        block = tiling.block_for(target).evaluate({})
        tile, why = model.best(Expr.of(block), Expr.of(tiling.outputs), width)
        why = f"{block} transformed patches stay in the cache; {why}"
        return cls(microkernel=model.microkernel.name, tile=tile, block=int(block)), why

    def check(self, kernel: TensorOp, target: Target) -> None:
        check_tile(self.microkernel, self.tile, kernel, target)

    def packing(self, kernel: TensorOp, target: Target) -> Packing:
        return Packing(ProductAxes.of(kernel), self.tile[1])

    def tasks(self, kernel: TensorOp, target: Target) -> Tasks:
        tiling, width = Tiling.of(kernel), self.tile[1]
        tiles = self._task_tiles(tiling)
        steps = tiles * tiling.points * tiling.depth * (width // target.lanes())
        grid = ceil_div(tiling.tiles, tiles), ceil_div(tiling.outputs, width)
        return Tasks(grid, scaled(steps, target.cycles()))

    def emit(self, f: KernelFunction) -> None:
        assert f.kernel.convolution is not None
        driver = TileDriver.of(f.b, self.microkernel, self.tile[0], f.target.lanes())
        kind = LineLoops if len(f.kernel.convolution.tiled) == 1 else SquareLoops
        loops = kind(f, f.kernel.convolution, driver, self.block)
        loops.emit(self._task_tiles(loops.tiling))

    def _task_tiles(self, tiling: Tiling) -> Expr:
        """The number of the image's tiles in one task."""
        height, width = self.tile
        units = ceil_div(tiling.tiles, height) * ceil_div(tiling.outputs, width)
        each = task_size(units, ceil_div(self.block, height), self.tasks_per_thread)
        return minimum(each * height, self.block)
