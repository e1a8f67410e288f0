"""The loops of a Winograd convolution.

    for each group of tasks: one block of tiles, times some panels of columns
        for each tile: transform its patch of inputs, to one row of channels for each point
            if winograd/guard.py refuses the tile: keep its patch as it is instead
        for each panel of the group
            for each point: multiply those rows by the point's weights, in register tiles
            for each tile: transform its products back, or sum a refused one's windows directly
                then epilogue and store

Nothing that is transformed leaves the core's cache. The direct method takes its taps from the
transformed weights, which are in the cache by then, so the filter is not stored twice.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

from xdsl.dialects import arith
from xdsl.dialects.builtin import VectorType, f32, i32
from xdsl.ir import SSAValue

from .....abi import CACHE_LINE
from .....dialects.index import Expr, Index, ceil_div, flatten, minimum, product
from .....dialects.index import unflatten as unflatten_index
from .....dialects.kernel import ContractOp
from ....kernel.axes import ProductAxes, extent_of, unflatten
from ....kernel.winograd.guard import Guard
from ....kernel.winograd.tiling import FLOAT_BYTES, Tiling
from ....kernel.winograd.transforms import TAPS, from_points, tap_sources, to_points
from ...builder import INDEX, Lanes
from ...emitter import Emitter
from ..combiners import Combiner
from ..function import KernelFunction
from ..prefetch import Prefetch
from ..tiles import OuterProduct, TileDriver, block_length


class _Grid:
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


class WinogradLoops:
    def __init__(
        self, f: KernelFunction, contract: ContractOp, driver: TileDriver, block: int
    ) -> None:
        self.f, self.b, self.contract, self.driver = f, f.b, contract, driver
        self.tiling = tiling = Tiling.of(f.kernel)
        self.columns = ProductAxes.of(f.kernel).columns
        self.packed, self.layout = f.buffers[contract.rhs.source], contract.rhs.source_type
        self.panels, self.width = (self.layout.shape[n].evaluate({}) for n in (1, 3))
        self.lanes = f.target.lanes()
        self.tiles, self.block = product(tiling.grid), block
        self.channels = -(-tiling.inputs // self.lanes) * self.lanes

        n, self.patch_rows = tiling.patch, tiling.patch_rows
        self.inputs = _Grid(f, self.patch_rows, n, self.block * self.channels, "inputs")
        self.products = _Grid(f, self.patch_rows, n, self.block * self.width, "products")
        self.halfway = _Grid(f, self.patch_rows, n, max(self.channels, self.width), "halfway")
        self.results = _Grid(f, tiling.tile_rows, tiling.tile, self.width, "results")
        self.guard = Guard(f.b, tiling, self.lanes)
        self.is_direct = f.b.scratch(i32, self.block, "is_direct")

    def emit(self, task_tiles: Expr) -> None:
        b, tiling, block = self.b, self.tiling, self.block
        prefetch = Prefetch.of(b, self.packed, self.layout, ceil_div(block, self.driver.height))
        with self.f.task_groups(self.panels) as (task, first_panel, panels):
            first = b.let(task * task_tiles, self.tiles)
            count = b.let(minimum(self.tiles - first, task_tiles), block + 1)
            with b.loop(count, "tile") as t:
                self._transform_patch(self._corner(first + t), t)
            with b.loop(panels, "panel") as n:
                panel = b.let(first_panel + n, self.panels)
                with b.loop(tiling.points, "point") as point:
                    self._multiply(panel, point, count, prefetch)
                with b.loop(count, "tile") as t:
                    self._finish_tile(self._corner(first + t), t, panel)

    def _corner(self, tile: Expr) -> dict[SSAValue, Expr]:
        """The position of a tile's first result."""
        tiling = self.tiling
        at = unflatten_index(self.b.let(tile, self.tiles), tiling.grid)
        places = zip(tiling.rows, at, tiling.grid, strict=True)
        return {axis: self.b.let(n, count) * tiling.step(axis) for axis, n, count in places}

    def _present(self, corner: dict[SSAValue, Expr]) -> tuple[Expr, Expr]:
        """How many rows and columns of a tile are inside the image."""
        tile = self.tiling.tile
        *down, along = (
            block_length(extent_of(axis), corner[axis] // tile, tile) for axis in self.tiling.tiled
        )
        return product(down), along

    def _transform_patch(self, corner: dict[SSAValue, Expr], slot: Expr) -> None:
        b, n, (*taps, channel) = self.b, self.tiling.patch, self.contract.axes
        importance = self.contract.importance
        with b.loop(self.patch_rows, "row") as row:
            self.guard.start_row()
            for lanes in b.vectors(self.tiling.inputs, self.lanes):
                point = corner | {taps[0]: row, channel: lanes.position}
                bodies = [self.f.at(point | {taps[-1]: Expr.of(x)}, lanes) for x in range(n)]
                patch = [body[self.contract.lhs.result] for body in bodies]
                self.guard.include(patch, importance and bodies[0][importance])
                for x, value in enumerate(to_points(b, patch)):
                    self.halfway.store(value, row, x, 0, _whole(lanes))
            self.guard.finish_row(row)
        is_balanced = self.guard.is_balanced(*self._present(corner))
        self._down_columns(
            to_points, self.halfway, 0, self.inputs, slot * self.channels, self.channels
        )
        b.store(b.constant(0, i32), self.is_direct, slot)
        with b.when(b.apply(arith.XOrIOp, is_balanced, 1)):
            self._keep_patch(corner, slot)

    def _keep_patch(self, corner: dict[SSAValue, Expr], slot: Expr) -> None:
        """Overwrites a patch's transform with the patch, and marks it for the direct method.

        A patch of only zeros is not marked, since it needs no direct method.
        """
        b, (*taps, channel) = self.b, self.contract.axes
        with b.loop(self.tiling.points, "pixel") as pixel:
            for lanes in b.vectors(self.tiling.inputs, self.lanes):
                point = corner | unflatten(pixel, taps) | {channel: lanes.position}
                value = self.f.at(point, lanes)[self.contract.lhs.result]
                self.inputs.store(value, 0, pixel, slot * self.channels, _whole(lanes))
                counts = b.select(b.compare("une", value, 0), b.constant(1, i32), 0)
                any_lane = Combiner.of("max", i32).join_lanes(b, counts)
                so_far = b.load(self.is_direct, slot)
                b.store(b.apply(arith.OrIOp, so_far, any_lane), self.is_direct, slot)

    def _down_columns(
        self,
        transform: Callable[[Emitter, Sequence[SSAValue]], Sequence[SSAValue]],
        source: _Grid,
        start: Index,
        target: _Grid,
        to: Index,
        length: int,
    ) -> None:
        with self.b.loop(self.tiling.patch, "column") as x:
            for lanes in self.b.vectors(length, self.lanes):
                column = [source.load(y, x, start, lanes) for y in range(self.patch_rows)]
                for y, value in enumerate(transform(self.b, column) if column[1:] else column):
                    target.store(value, y, x, to, lanes)

    def _multiply(self, panel: Expr, point: Expr, count: Expr, prefetch: Prefetch) -> None:
        b, depth, width, driver = self.b, Expr.of(self.tiling.inputs), self.width, self.driver
        across = [b.lanes(v, self.lanes, self.lanes) for v in range(0, width, self.lanes)]
        weights = flatten([0, panel, point * depth, 0], self.layout.shape)
        following = (weights + depth * width) % self.layout.elements
        # In a short last block, a register tile may take rows whose products nobody reads.
        for tile in driver.tiles(0, count, self.block):
            ahead = prefetch.start(following, tile.number, depth)
            for rows in tile.variants():
                starts = [self.inputs.offset(0, point, row * self.channels) for row in rows]

                def factors(k: Expr) -> list[OuterProduct]:
                    right = [
                        b.load(self.packed, weights + k * width + v.position, v) for v in across
                    ]
                    return [([b.load(self.inputs.buffer, start + k) for start in starts], right)]

                slots = [(row * width, v) for row in rows for v in across]
                zeros = [driver.zero] * len(slots)
                totals = driver.multiply(depth, zeros, factors, partial(prefetch.emit, ahead))
                for total, slot in zip(totals, slots, strict=True):
                    self.products.store(total, 0, point, *slot)

    def _finish_tile(self, corner: dict[SSAValue, Expr], slot: Expr, panel: Expr) -> None:
        b, tiling, (*down, along) = self.b, self.tiling, self.tiling.tiled
        (height, width), is_direct = self._present(corner), b.load(self.is_direct, slot)
        with b.when(b.compare("eq", is_direct, 0)):
            self._transform_back(slot, height)
        with b.when(b.compare("ne", is_direct, 0)):
            self._sum_windows(slot, panel)
        with b.loop(height, "row") as y, b.loop(width, "pixel") as x:
            steps = {**dict.fromkeys(down, y), along: x}
            pixel = {axis: b.let(corner[axis] + n, extent_of(axis)) for axis, n in steps.items()}
            self._finish_pixel(corner | pixel, y * tiling.tile + x, panel)

    def _transform_back(self, slot: Expr, height: Expr) -> None:
        self._down_columns(
            from_points, self.products, slot * self.width, self.halfway, 0, self.width
        )
        with self.b.loop(height, "row") as y:
            for lanes in self.b.vectors(self.width, self.lanes):
                row = [self.halfway.load(y, x, 0, lanes) for x in range(self.tiling.patch)]
                for x, value in enumerate(from_points(self.b, row)):
                    self.results.store(value, y, x, 0, lanes)

    def _sum_windows(self, slot: Expr, panel: Expr) -> None:
        """Convolves a tile directly, one vector of columns at a time, in half the registers."""
        b, tiling, depth = self.b, self.tiling, self.tiling.inputs
        height = min(self.f.target.vector_registers // 2 // tiling.tile, tiling.tile_rows)
        pixels = [(y, x) for y in range(height) for x in range(tiling.tile)]
        zeros = [b.constant(0, VectorType(f32, [self.lanes]))] * len(pixels)

        def one_tap(
            top: Expr, lanes: Lanes, tap: Expr, totals: Sequence[SSAValue]
        ) -> list[SSAValue]:
            down, along = divmod(tap, TAPS)
            taps = [b.let(n, TAPS) for n in (down, along)[-len(tiling.tiled) :]]
            first = self.inputs.offset(top + down, along, slot * self.channels)
            first = b.let(first, self.inputs.offset(self.patch_rows, 0, 0))
            starts = [first + self.inputs.offset(y, x, 0) for y, x in pixels]
            weight = self._reader_of_tap(panel, taps, lanes)

            def step(k: Expr, sums: Sequence[SSAValue]) -> list[SSAValue]:
                inputs, factor = (b.load(self.inputs.buffer, at + k) for at in starts), weight(k)
                return [b.fma(x, factor, total) for x, total in zip(inputs, sums, strict=True)]

            return list(map(b.add, totals, b.fold(depth, zeros, step)))

        with b.loop(tiling.tile_rows // height, "rows") as n:
            for lanes in b.vectors(self.width, self.lanes):
                taps = TAPS ** len(tiling.tiled)
                totals = b.fold(taps, zeros, partial(one_tap, n * height, lanes), "tap")
                for (y, x), total in zip(pixels, totals, strict=True):
                    self.results.store(total, n * height + y, x, 0, lanes)

    def _reader_of_tap(
        self, panel: Expr, taps: Sequence[Expr], lanes: Lanes
    ) -> Callable[[Expr], SSAValue]:
        """A function that gives one tap's weights for an input channel.

        It recovers them from two points of the transformed filter along each axis.
        """
        b, patch = self.b, self.tiling.patch

        def chosen(tap: Expr, options: Sequence[SSAValue]) -> SSAValue:
            first, middle, last = options
            later = b.select(b.compare("eq", b.index(tap), 1), middle, last)
            return b.select(b.compare("eq", b.index(tap), 0), first, later)

        terms = [(Expr(), b.constant(1, f32))]
        for tap in taps:
            sources = [
                (
                    b.bind(chosen(tap, [b.constant(point, INDEX) for point, _ in options]), patch),
                    chosen(tap, [b.constant(float(factor), f32) for _, factor in options]),
                )
                for options in zip(*tap_sources(patch), strict=True)
            ]
            terms = [(p * patch + q, b.mul(f, g)) for p, f in terms for q, g in sources]

        def read(k: Expr) -> SSAValue:
            def term(point: Expr, factor: SSAValue) -> SSAValue:
                index = [0, panel, point * self.tiling.inputs + k, lanes.position]
                return b.mul(b.load(self.packed, flatten(index, self.layout.shape), lanes), factor)

            return reduce(b.add, (term(*pair) for pair in terms))

        return read

    def _finish_pixel(self, point: dict[SSAValue, Expr], place: Expr, panel: Expr) -> None:
        present = block_length(Expr.of(self.tiling.outputs), panel, self.width, self.lanes)
        for v in self.b.vectors(present, self.lanes, min(self.f.group, self.width // self.lanes)):
            body = self.f.at(point | unflatten(panel * self.width + v.position, self.columns), v)
            body.given(self.contract.result, self.results.load(0, place, 0, v)).store_result()


def _whole(lanes: Lanes) -> Lanes:
    """The lanes without their mask. Scratch has room for those past the last channel, as zeros."""
    return replace(lanes, mask=None)
