"""The loops of a product or a convolution. blocking.py has a picture of the blocks.

    for each group of tasks: some rows of an M block, times the panels of an N block
        for each K block
            for each panel
                for each tile of the rows
                    prefetch what the epilogue needs of large tensors
                    for each tap of a convolution's window: find each row's pixel, or zeros
                        for k: multiply in registers, and prefetch the next panel's K block
                    after the last K block, for each row of the tile: epilogue and store

A panel's K block comes from memory once, and from the cache for every further tile. If it is
not stored as it is multiplied, it is expanded onto the stack for them. A tile of one row only waits
for memory, so it may read the K block in several streams, and multiplies what it expands at once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import TypeAlias

from xdsl.dialects.builtin import VectorType, f32, i32
from xdsl.ir import SSAValue

from .....dialects import native
from .....dialects.index import Expr, Shape, at_most, ceil_div, maximum, minimum, product
from .....dialects.kernel import ContractOp, DotOp
from .....dialects.tensor import TRAILER_WORDS
from ....kernel.axes import Point, ProductAxes, extent_of, unflatten
from ..function import KernelFunction
from ..prefetch import FEW_TILES, Prefetch, large_accesses, prefetch_accesses
from ..quantise import store_group
from ..tiles import UNROLLED_STEPS, OuterProduct, Tile, TileDriver, block_length
from .blocking import Blocking
from .left_factor import LeftFactor
from .right_factor import RightFactor, Vectors

# Among this many tiles, the last may overlap the one before.
MANY_TILES = 32
# Up to this depth the epilogue weighs enough to be unrolled, which keeps the sums in registers.
SHALLOW = 192
# Up to this one a window's taps are unrolled too, which turns their addresses into constants.
SMALL_WINDOW = 32

Multiply: TypeAlias = Callable[[Sequence[SSAValue]], Sequence[SSAValue]]


@dataclass(frozen=True)
class KBlock:
    """A K block of one panel: `depth` steps along the last axis, for each of some taps."""

    batch: Expr
    panel: Expr
    number: Expr
    first_tap: Expr
    taps: Expr
    first: Expr
    depth: Expr
    place: Shape
    """Where it starts in the right factor."""


class Gemm:
    def __init__(
        self,
        f: KernelFunction,
        contract: ContractOp | DotOp,
        steps: Shape,
        driver: TileDriver,
        width: int,
        blocks: Blocking,
        most_streams: int,
    ) -> None:
        """`steps` counts the microkernel's steps along each of the product's own axes."""
        self.f, self.b, self.contract, self.driver, self.blocks = f, f.b, contract, driver, blocks
        self.roles, self.taps, self.depth = ProductAxes.of(f.kernel), product(steps[:-1]), steps[-1]
        _, self.rows, self.columns = self.roles.extents
        self.width, self.lanes = width, driver.lanes
        self.left, self.right = self.factors()
        self.panels = self.right.layout.shape[1]
        self.vectors, self.most_streams = width // self.lanes, most_streams
        self.zero = f.b.constant(0, VectorType(contract.result.type, [self.lanes]))

        self.k_blocks_of_a_tap = maximum(ceil_div(self.depth, blocks.block_depth), 1)
        self.k_blocks = maximum(ceil_div(self.taps, blocks.block_taps), 1) * self.k_blocks_of_a_tap
        # The sums pass through memory, so that the epilogue is a loop and not a copy for each.
        kept = driver.height if self.k_blocks == 1 else blocks.block_panels * blocks.most_block_rows
        self.sums = f.b.scratch(contract.result.type, kept * width, "sums")
        longest = blocks.block_depth + TRAILER_WORDS
        self.left_factor = LeftFactor(f, contract, self.left, longest, self.lanes)
        step = -(-width // self.right.steps_per_word)
        tiles = ceil_div(minimum(self.rows, blocks.block_rows), driver.height)
        self.prefetch = Prefetch.of(f.b, self.right.buffer, self.right.layout, step, tiles)
        self.has_many_tiles = at_most(MANY_TILES * driver.height, self.rows.constant or 0)
        self.is_shallow = f.group == 1 and at_most(self.taps * self.depth, SHALLOW)
        self.is_short = at_most(self.taps * self.depth, SMALL_WINDOW)
        # Halves take one or two instructions to widen, which few tiles do better by themselves.
        is_few = at_most(self.rows, FEW_TILES * driver.height)
        is_worth_it = self.rows != 1 if self.right.is_compressed else not is_few
        self.is_expanded = is_worth_it and (self.right.is_compressed or self.right.holds_halves)
        self.streamed = large_accesses(f, self.roles.columns[-1:])

    def factors(self) -> tuple[SSAValue, RightFactor]:
        """The left factor's buffer, with one element for each step, and the right factor."""
        right = RightFactor(self.f, self.contract, self.lanes)
        return self.f.buffers[self.contract.lhs.source], right

    def emit(self, task_rows: Expr) -> None:
        b, rows, blocks = self.b, self.rows, self.blocks
        with self.f.task_groups(blocks.block_panels) as (batch, task, first_panel, panels):
            first_row = b.let(task * task_rows, rows)
            count = minimum(rows - first_row, task_rows)
            with b.loop(self.k_blocks, "k_block") as number, b.loop(panels, "panel") as n:
                block = self._k_block(batch, b.let(first_panel + n, self.panels), number)
                following = self._following(batch, first_panel, panels, n, number)
                upcoming, shared = self.right.offset(following.place), self._share(block, count)
                for tile in self.driver.tiles(first_row, count, rows, self.has_many_tiles):
                    place = n * blocks.most_block_rows + tile.number * self.driver.height
                    sums = Expr() if self.k_blocks == 1 else place * self.width
                    steps = block.taps * block.depth
                    ahead = self.prefetch.start(upcoming, tile.number, steps)
                    self._tile(block, tile, shared, sums, ahead)

    def _share(self, block: KBlock, rows: Expr) -> tuple[SSAValue, Expr]:
        """The buffer and the offset at which the tiles of so many rows find a K block."""
        if not self.is_expanded:
            return self.right.buffer, self.right.offset(block.place)
        b, steps = self.b, self.blocks.block_taps * self.blocks.block_depth
        panel = b.scratch(f32 if self.right.holds_floats else i32, steps * self.width, "panel")
        with b.when(b.compare("sgt", b.index(rows), 1)):
            self.right.expand_into(panel, block.place, block.taps * block.depth)
        return panel, Expr()

    def _k_block(self, batch: Expr, panel: Expr, number: Expr) -> KBlock:
        blocks, (group, part) = self.blocks, divmod(number, self.k_blocks_of_a_tap)
        first_tap, first = group * blocks.block_taps, part * blocks.block_depth
        point = self.roles.at(batch) | dict.fromkeys(self.contract.axes, Expr())
        place = self.contract.rhs.index(point)[0], panel, first_tap * self.depth + first
        taps = block_length(self.taps, group, blocks.block_taps)
        depth = block_length(
            self.depth, part, blocks.block_depth, max(UNROLLED_STEPS, self.right.unit)
        )
        if not at_most(1, self.depth):
            depth = minimum(depth, self.depth)
        return KBlock(batch, panel, number, first_tap, taps, first, depth, place)

    def _following(self, batch: Expr, first: Expr, panels: Expr, n: Expr, number: Expr) -> KBlock:
        """The next K block. The loops over panels, K blocks and N blocks count on like digits."""
        carry, n = divmod(n + 1, panels)
        carry, number = divmod(number + carry, self.k_blocks)
        return self._k_block(batch, (first + carry * panels + n) % self.panels, number)

    def _tile(
        self, block: KBlock, tile: Tile, shared: tuple[SSAValue, Expr], sums: Expr, ahead: Expr
    ) -> None:
        b, finished = self.b, tile.present * ((block.number + 1) // self.k_blocks)
        buffer, offset = shared
        if self.streamed:
            with b.loop(finished, "row") as r:
                start = self.roles.at(block.batch, tile.row(r), block.panel * self.width)
                prefetch_accesses(self.f.at(start), self.streamed, self.width)
        if self.is_short:
            # LLVM would hoist all the weights out of the loop over tiles, and then spill the sums.
            moving = b.apply(native.OpaqueOp, b.index(offset + tile.number))
            offset = b.bind(b.sub(moving, b.index(tile.number)), self.right.layout.elements)
        for rows in tile.variants():
            self._multiply(block, rows, self.right.reader_in(buffer, offset), sums, ahead)
        with b.loop(finished, "row", unroll=self.is_shallow) as r:
            self._finish_row(block, tile.row(r), sums + r * self.width)

    def _multiply(
        self, block: KBlock, rows: list[Expr], right: Vectors, sums: Expr, ahead: Expr
    ) -> None:
        b, points = self.b, [self.roles.at(block.batch, row) for row in rows]
        if self.taps != 1:
            points = list(map(self._computed_once, points))
        across = self.right.across()
        slots = [(sums + r * self.width + v.position, v) for r in range(len(rows)) for v in across]
        if self.k_blocks != 1:
            with b.when(b.compare("eq", b.index(block.number), 0)):
                for slot in slots:
                    b.store(self.zero, self.sums, *slot)
        streams = self._count_streams(block)
        if len(rows) == 1 and (streams > 1 or self.is_expanded or self.right.is_compressed):
            totals = self._one_row(block, points[0], streams)
        else:
            totals = self._rows(block, points, right, ahead)
        for slot, total in zip(slots, totals, strict=True):
            so_far = total if self.k_blocks == 1 else b.add(b.load(self.sums, *slot), total)
            b.store(so_far, self.sums, *slot)

    def _rows(
        self, block: KBlock, rows: list[Point], right: Vectors, ahead: Expr
    ) -> Sequence[SSAValue]:
        weight_bytes = self.contract.rhs.source_type.bytes
        is_cached = self.has_many_tiles and at_most(weight_bytes, self.f.target.machine.l1_bytes)

        def one_tap(tap: Expr, totals: Sequence[SSAValue]) -> Sequence[SSAValue]:
            window, done = self._window(block, tap), tap * block.depth
            starts = [point | window for point in rows]
            readers = [self.reader(point, block.first) for point in starts]

            def factors(k: Expr) -> list[OuterProduct]:
                vectors = right(done + k)
                return [([read(k) for read in readers], vectors)]

            def prefetch(k: Expr, steps: int) -> None:
                if not is_cached:
                    self.prefetch.emit(ahead, done + k, steps)

            run = partial(self.driver.multiply, block.depth, factors=factors, prefetch=prefetch)
            return self.add_tap(starts, totals, run)

        zeros = [self.zero] * len(rows) * self.vectors
        return self.b.fold(block.taps, zeros, one_tap, "tap", unroll=self.is_short)

    def _count_streams(self, block: KBlock) -> int:
        """How many places of a weight one row reads at once.

        It is the most that divide the K block evenly, and whose sums fit in registers.
        """
        free = self.f.target.vector_registers - 1 - self.driver.microkernel.temporaries
        if block.taps == 1 and isinstance(self.contract, DotOp) and self.contract.has_offsets:
            return 1  # each stream would add the group's offset
        shared = block.depth // self.right.unit if block.taps == 1 else block.taps
        counts = range(min(free // self.vectors, self.most_streams), 1, -1)
        return next((n for n in counts if shared % n == 0), 1)

    def _one_row(self, block: KBlock, row: Point, streams: int) -> Sequence[SSAValue]:
        """Each stream has sums of its own, over its share of the taps, or else of the only one."""
        b, is_by_taps = self.b, block.taps != 1
        taps = block.taps // streams if is_by_taps else block.taps
        depth = block.depth if is_by_taps else block.depth // streams
        (*panel, start), unit, vectors = block.place, self.right.unit, self.vectors

        def one_tap(tap: Expr, totals: Sequence[SSAValue]) -> Sequence[SSAValue]:
            places = [
                (tap + n * taps, Expr()) if is_by_taps else (tap, n * depth) for n in range(streams)
            ]
            points = [row | self._window(block, tap) for tap, _ in places]
            readers = [
                (self.reader(point, block.first + first), start + tap * block.depth + first)
                for point, (tap, first) in zip(points, places, strict=True)
            ]

            def one_stream(n: int, k: Expr, sums: Sequence[SSAValue]) -> Sequence[SSAValue]:
                left, first = readers[n]
                right, own = self.right.reader((*panel, first + k)), sums[n * vectors :][:vectors]
                return self.driver.multiply(
                    unit, own, lambda step: [([left(k + step)], right(step))], unroll=unit
                )

            def one_unit(k: Expr, sums: Sequence[SSAValue]) -> Sequence[SSAValue]:
                return [x for n in range(streams) for x in one_stream(n, k * unit, sums)]

            return self.add_tap(points, totals, partial(b.fold, depth // unit, step=one_unit))

        parts = b.fold(taps, [self.zero] * streams * self.vectors, one_tap, "tap")
        return [reduce(b.add, parts[v :: self.vectors]) for v in range(self.vectors)]

    def _window(self, block: KBlock, tap: Expr) -> Point:
        position = self.b.let(block.first_tap + tap, self.taps)
        return self._computed_once(unflatten(position, self.contract.axes[:-1]))

    def add_tap(
        self, rows: Sequence[Point], totals: Sequence[SSAValue], run: Multiply
    ) -> Sequence[SSAValue]:
        """Adds one tap's products to `totals`. `run` adds them to the sums that it is given."""
        return run(totals)

    def _computed_once(self, point: Point) -> Point:
        return {axis: self.b.let(at, extent_of(axis)) for axis, at in point.items()}

    def reader(self, point: Point, first: Expr) -> Callable[[Expr], SSAValue]:
        """A function that loads one row's left factor at each step from `first`."""
        lhs, axis = self.contract.lhs, self.contract.axes[-1]
        index = lhs.index(self.f.at(point | {axis: first}).point)
        if self.left_factor.zeros is None or not lhs.unproved(index):
            return lambda k: self.f.at(point | {axis: first + k})[lhs.result]
        return self.reader_at(index, lhs.source_type.shape)

    def reader_at(self, index: Shape, shape: Shape) -> Callable[[Expr], SSAValue]:
        """Like `reader`, for a left factor whose steps are contiguous from `index`."""
        buffer, start = self.left_factor.find(index, shape)
        return lambda k: self.b.load(buffer, start + k)

    def _finish_row(self, block: KBlock, row: Expr, sums: Expr) -> None:
        present = block_length(self.columns, block.panel, self.width, self.lanes)
        group = min(self.f.group, self.vectors)
        is_quantised = self.f.tensor.result.type.dtype.is_quantised
        for v in self.b.vectors(present, self.lanes, group, self.is_shallow):
            total = self.b.load(self.sums, sums + v.position, v)
            column = block.panel * self.width + v.position
            body = self.f.at(self.roles.at(block.batch, row, column), v)
            body.given(self.contract.result, total)
            if is_quantised:
                self.b.store(body[self.f.kernel.yielded[0]], self.sums, sums + v.position, v)
            else:
                body.store_result()
        if is_quantised:
            length = self.f.kernel.extents[-1]
            with self.b.loop(present // length, "group") as n:
                first = self.roles.at(block.batch, row, block.panel * self.width + n * length)
                store_group(self.f, self.sums, sums + n * length, self.f.at(first).point)
