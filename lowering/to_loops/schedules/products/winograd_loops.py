"""The loops that all Winograd convolutions share.

    for each group of tasks: one block of tiles, times some panels of columns
        for each patch: transform its inputs, to one row of channels for each point
        for each tile: ask winograd/guard.py whether it needs the direct method instead
        for each panel of the group
            for each point: multiply those rows by the point's weights, in register tiles
            for each tile: transform its products back, or sum a refused one's windows directly
                then epilogue and store

Nothing that is transformed leaves the core's cache. The direct method takes its taps from the
transformed weights, which are in the cache by then, so the filter is not stored twice.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

from xdsl.dialects import arith
from xdsl.dialects.builtin import f32, i32
from xdsl.ir import SSAValue

from .....abi import CACHE_LINE
from .....dialects.index import Expr, Index, ceil_div, flatten, maximum, minimum
from .....dialects.index import unflatten as unflatten_index
from .....dialects.kernel import ContractOp
from ....kernel.axes import Point, ProductAxes, extent_of, unflatten
from ....kernel.winograd.guard import add_energies
from ....kernel.winograd.tiling import FLOAT_BYTES, Tiling
from ....kernel.winograd.transforms import tap_sources, to_points
from ...builder import INDEX, Lanes
from ..combiners import Combiner
from ..function import KernelFunction
from ..prefetch import Prefetch
from ..tiles import OuterProduct, TileDriver, block_length
from .left_factor import LeftFactor, fold_vectors


class Grid:
    """Scratch with a row for each point of a patch.

    Rows would collide in the cache if their distance were a power of two, so a line parts them.
    """

    def __init__(self, f: KernelFunction, outer: int, inner: int, length: int, name: str) -> None:
        self.b, self.inner, self.stride = f.b, inner, length + CACHE_LINE // FLOAT_BYTES
        self.buffer = f.b.scratch(f32, outer * inner * self.stride, name)

    def offset(self, outer: Index, inner: Index, position: Index) -> Expr:
        return Expr.of((outer * self.inner + inner) * self.stride + position)

    def load(self, outer: Index, inner: Index, start: Index, lanes: Lanes) -> SSAValue:
        return self.b.load(self.buffer, self.offset(outer, inner, start + lanes.position), lanes)

    def store(
        self, value: SSAValue, outer: Index, inner: Index, start: Index, lanes: Lanes
    ) -> None:
        self.b.store(value, self.buffer, self.offset(outer, inner, start + lanes.position), lanes)


class WinogradLoops(ABC):
    """A tile's `slot` is its number within the block."""

    def __init__(
        self, f: KernelFunction, contract: ContractOp, driver: TileDriver, block: int
    ) -> None:
        self.f, self.b, self.contract, self.driver = f, f.b, contract, driver
        self.tiling = tiling = Tiling.of(f.kernel)
        self.columns = ProductAxes.of(f.kernel).columns
        self.packed, self.layout = f.buffers[contract.rhs.source], contract.rhs.source_type
        self.panels, self.width = (self.layout.shape[n].evaluate({}) for n in (1, 3))
        self.lanes, self.block = f.target.lanes(), block
        self.channels = -(-tiling.inputs // self.lanes) * self.lanes
        self.left_factor = LeftFactor(
            f, contract, f.buffers[contract.lhs.source], tiling.inputs, self.lanes
        )

        n, rows = tiling.patch, tiling.points // tiling.patch
        self.inputs = Grid(f, rows, n, (block + tiling.halo) * self.channels, "inputs")
        self.products = Grid(f, rows, n, block * self.width, "products")
        self.results = Grid(f, tiling.tile if rows > 1 else 1, tiling.tile, self.width, "results")
        self.is_direct = f.b.scratch(i32, block, "is_direct")

    @abstractmethod
    def transform_block(self, first: Expr, count: Expr) -> None:
        """Fills `inputs` and `is_direct`, for `count` tiles from the `first`."""

    @abstractmethod
    def transform_back(self, slot: Expr) -> None:
        """Fills `results` from one tile's `products`."""

    @abstractmethod
    def sum_windows(self, corner: Point, slot: Expr, panel: Expr) -> None:
        """Fills `results` by the direct method."""

    def emit(self, task_tiles: Expr) -> None:
        b, tiling, block = self.b, self.tiling, self.block
        tiles = ceil_div(block, self.driver.height)
        prefetch = Prefetch.of(
            b, self.packed, self.layout, self.layout.shape[-1].evaluate({}), tiles
        )
        with self.f.task_groups(self.panels) as (task, first_panel, panels):
            first = b.let(task * task_tiles, tiling.tiles)
            count = b.let(minimum(tiling.tiles - first, task_tiles), block + 1)
            self.transform_block(first, count)
            with b.loop(panels, "panel") as n:
                panel = b.let(first_panel + n, self.panels)
                with b.loop(tiling.points, "point") as point:
                    self._multiply(panel, point, count, prefetch)
                with b.loop(count, "tile") as t:
                    self._finish_tile(self.corner(first + t), t, panel)

    def corner(self, tile: Expr) -> Point:
        """The position of a tile's first result."""
        b, tiling = self.b, self.tiling
        at = unflatten_index(b.let(tile, tiling.tiles + tiling.halo), tiling.grid)
        places = zip(tiling.order, at, tiling.grid, strict=True)
        return {axis: tiling.corner(axis, b.let(n, count)) for axis, n, count in places}

    def present(self, corner: Point) -> list[Expr]:
        """How many of a tile's results are inside the image, along each axis that is tiled."""
        tiling, counts = self.tiling, list[Expr]()
        for axis, dilation in tiling.dilations.items():
            left = maximum(ceil_div(extent_of(axis) - corner[axis], dilation), 0)
            counts.append(self.b.let(minimum(left, tiling.tile), tiling.tile + 1))
        return counts

    def transform_row(self, point: Point, to: Grid, row: Index, start: Index) -> Sequence[SSAValue]:
        """Transforms one row of a patch into a row of `to`, and returns each pixel's energies."""
        b, contract, n = self.b, self.contract, self.tiling.patch
        along, channel = contract.axes[len(contract.tiled) - 1], contract.axes[-1]
        first = point.get(along, Expr())
        readers = [self.left_factor.reader(point | {along: first + x}) for x in range(n)]

        def step(lanes: Lanes, energies: Sequence[SSAValue]) -> Sequence[SSAValue]:
            pixels = [read(lanes) for read in readers]
            for x, value in enumerate(to_points(b, pixels)):
                to.store(value, row, x, start, whole(lanes))
            body = self.f.at({channel: lanes.position}, lanes)
            return add_energies(
                b, energies, pixels, contract.importance and body[contract.importance]
            )

        return fold_vectors(b, self.tiling.inputs, self.lanes, [self.driver.zero] * n, step)

    def mark_unless_zero(self, inputs: SSAValue, slot: Expr) -> None:
        """Marks a tile for the direct method, which one with only zeros as inputs does not need."""
        b = self.b
        counts = b.select(b.compare("une", inputs, 0), b.constant(1, i32), 0)
        any_lane = Combiner.of("max", i32).join_lanes(b, counts)
        b.store(b.apply(arith.OrIOp, b.load(self.is_direct, slot), any_lane), self.is_direct, slot)

    def _multiply(self, panel: Expr, point: Expr, count: Expr, prefetch: Prefetch) -> None:
        b, tiling, width, driver = self.b, self.tiling, self.width, self.driver
        across = [b.lanes(v, self.lanes, self.lanes) for v in range(0, width, self.lanes)]
        weights = flatten([0, panel, point * tiling.depth, 0], self.layout.shape)
        following = (weights + tiling.depth * width) % self.layout.elements
        dilation = tiling.dilations[tiling.tiled[-1]]

        def add_part(
            rows: Sequence[Expr], ahead: Expr, part: Expr, totals: Sequence[SSAValue]
        ) -> Sequence[SSAValue]:
            slots, done = (row + part * dilation for row in rows), part * tiling.inputs
            starts = [self.inputs.offset(0, point, slot * self.channels) for slot in slots]

            def factors(k: Expr) -> list[OuterProduct]:
                start = weights + (done + k) * width
                right = [b.load(self.packed, start + v.position, v) for v in across]
                return [([b.load(self.inputs.buffer, start + k) for start in starts], right)]

            def fetch(k: Expr, steps: int) -> None:
                prefetch.emit(ahead, done + k, steps)

            return driver.multiply(tiling.inputs, totals, factors, fetch)

        # In a short last block, a register tile may take rows whose products nobody reads.
        for tile in driver.tiles(0, count, self.block):
            ahead = prefetch.start(following, tile.number, Expr.of(tiling.depth))
            for rows in tile.variants():
                places = [(row * width, v) for row in rows for v in across]
                zeros = [driver.zero] * len(places)
                totals = b.fold(tiling.parts, zeros, partial(add_part, rows, ahead), "part")
                for total, place in zip(totals, places, strict=True):
                    self.products.store(total, 0, point, *place)

    def _finish_tile(self, corner: Point, slot: Expr, panel: Expr) -> None:
        b, tiling, is_direct = self.b, self.tiling, self.b.load(self.is_direct, slot)
        with b.when(b.compare("eq", is_direct, 0)):
            self.transform_back(slot)
        with b.when(b.compare("ne", is_direct, 0)):
            self.sum_windows(corner, slot, panel)
        height, width = [1, *self.present(corner)][-2:]
        with b.loop(height, "row") as y, b.loop(width, "pixel") as x:
            steps = zip(tiling.dilations.items(), (y, x)[-len(tiling.tiled) :], strict=True)
            pixel = {axis: b.let(corner[axis] + n * d, extent_of(axis)) for (axis, d), n in steps}
            self._finish_pixel(corner | pixel, y * tiling.tile + x, panel)

    def _finish_pixel(self, point: Point, place: Expr, panel: Expr) -> None:
        present = block_length(Expr.of(self.tiling.outputs), panel, self.width, self.lanes)
        for v in self.b.vectors(present, self.lanes, min(self.f.group, self.width // self.lanes)):
            body = self.f.at(point | unflatten(panel * self.width + v.position, self.columns), v)
            body.given(self.contract.result, self.results.load(0, place, 0, v)).store_result()

    def reader_of_tap(
        self, panel: Expr, taps: Sequence[Expr], lanes: Lanes
    ) -> Callable[[Expr], SSAValue]:
        """A function that gives one tap's weights, at each step of a point's sum.

        It recovers them from some points of the transformed filter along each axis.
        """
        b, patch = self.b, self.tiling.patch

        def chosen(tap: Expr, options: Sequence[SSAValue]) -> SSAValue:
            value = options[0]
            for n, option in enumerate(options[1:], 1):
                value = b.select(b.compare("eq", b.index(tap), n), option, value)
            return value

        def point_for(tap: Expr, points: Sequence[int]) -> Expr:
            if len(set(points)) == 1:
                return Expr.of(points[0])
            return b.bind(chosen(tap, [b.constant(point, INDEX) for point in points]), patch)

        terms = [(Expr(), b.constant(1, f32))]
        for tap in taps:
            sources = [
                (
                    point_for(tap, [point for point, _ in options]),
                    chosen(tap, [b.constant(float(factor), f32) for _, factor in options]),
                )
                for options in zip(*tap_sources(patch), strict=True)
            ]
            terms = [(p * patch + q, b.mul(f, g)) for p, f in terms for q, g in sources]

        def read(k: Expr) -> SSAValue:
            def term(point: Expr, factor: SSAValue) -> SSAValue:
                index = [0, panel, point * self.tiling.depth + k, lanes.position]
                return b.mul(b.load(self.packed, flatten(index, self.layout.shape), lanes), factor)

            return reduce(b.add, (term(*pair) for pair in terms))

        return read


def whole(lanes: Lanes) -> Lanes:
    """The lanes without their mask. Scratch has room for those past the last channel, as zeros."""
    return replace(lanes, mask=None)
