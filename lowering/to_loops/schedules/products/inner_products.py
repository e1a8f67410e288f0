"""The schedule for a product or a convolution with too few columns to fill a vector.

Its vectors run along the summed axis instead, and their lanes are added up at the end.

    for each task: a block of rows
        for each tile of the rows
            for each tap, and each vector of its run: multiply each row by each column
            add up the lanes of each sum
        for each column, and each vector of rows: epilogue and store
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from xdsl.dialects.builtin import VectorType
from xdsl.ir import SSAValue

from .....dialects.index import Expr, at_most, ceil_div, minimum, product
from .....dialects.kernel import ContractOp, TensorOp
from ....kernel.axes import Point, ProductAxes, extent_of, is_depthwise, unflatten
from ....target.cpu import Target
from ...builder import Lanes
from ...tasks import Tasks
from ..errors import require
from ..function import KernelFunction
from ..schedule import Packing, Schedule
from ..tile_sizes import MOST_ROWS
from ..tiles import block_length
from .blocking import LONGEST_K_BLOCK
from .left_factor import LeftFactor, fold_vectors, has_runs

MOST_COLUMNS = 8
# The rows of a task. They fill whole tiles, and whole vectors in the epilogue.
BLOCK = 32
# Two shuffles and an addition, for each sum whose lanes are added up.
INSTRUCTIONS_PER_SUM = 3
# Its tiles are smaller than those of `contraction`, and so load more for each multiplication.
LEAST_GAIN = 1.5


@dataclass(frozen=True, kw_only=True)
class InnerProducts(Schedule):
    name = "inner_products"

    height: int
    """The number of rows whose sums are in registers together, for all columns."""

    @classmethod
    def applies_to(cls, kernel: TensorOp) -> bool:
        contract = kernel.product
        if not isinstance(contract, ContractOp) or contract.tiled or is_depthwise(kernel):
            return False
        columns = ProductAxes.of(kernel).extents[2].constant or 0
        return 0 < columns <= MOST_COLUMNS and bool(product(contract.extents).constant)

    @classmethod
    def select(cls, kernel: TensorOp, target: Target, width: int | None) -> tuple[Self, str] | None:
        contract, (_, rows, columns) = _contract_of(kernel), ProductAxes.of(kernel).extents
        steps, lanes = _vector_steps(kernel, target), _lanes_of(kernel, target)
        cost = columns.evaluate({}) * (steps + INSTRUCTIONS_PER_SUM)
        pays = LEAST_GAIN * cost <= product(contract.extents).evaluate({})
        if width != 1 and (width or not pays or not has_runs(contract) or steps > LONGEST_K_BLOCK):
            return None
        height = max(x for x in _heights(kernel, target) if x == 1 or not at_most(rows, x // 2))
        return cls(height=height), f"{columns} of a vector's {lanes} lanes would hold a column"

    def check(self, kernel: TensorOp, target: Target) -> None:
        heights = _heights(kernel, target)
        require(self.height in heights, f"on {target.name}, the height is one of {heights}")

    def packing(self, kernel: TensorOp, target: Target) -> Packing:
        return Packing(ProductAxes.of(kernel), 1)

    def tasks(self, kernel: TensorOp, target: Target) -> Tasks:
        batches, rows, columns = ProductAxes.of(kernel).extents
        cycles = minimum(rows, BLOCK) * columns * _vector_steps(kernel, target)
        return Tasks((batches, ceil_div(rows, BLOCK)), cycles)

    def emit(self, f: KernelFunction) -> None:
        _Loops(f, self.height).emit()


def _contract_of(kernel: TensorOp) -> ContractOp:
    assert isinstance(kernel.product, ContractOp)
    return kernel.product


def _lanes_of(kernel: TensorOp, target: Target) -> int:
    return target.lanes(_contract_of(kernel).rhs.source_type.dtype)


def _vector_steps(kernel: TensorOp, target: Target) -> int:
    """The number of multiplications of vectors that make one sum."""
    *taps, depth = _contract_of(kernel).extents
    return int((product(taps) * ceil_div(depth, _lanes_of(kernel, target))).evaluate({}))


def _heights(kernel: TensorOp, target: Target) -> list[int]:
    """The powers of two whose sums fit in registers, beside the factors of one step."""
    columns = ProductAxes.of(kernel).extents[2].evaluate({})
    heights = (1 << n for n in range(MOST_ROWS.bit_length()))
    return [x for x in heights if x * columns + min(x, columns) < target.vector_registers]


class _Loops:
    def __init__(self, f: KernelFunction, height: int) -> None:
        self.f, self.b, self.contract, self.height = f, f.b, _contract_of(f.tensor), height
        self.roles, self.lanes = ProductAxes.of(f.kernel), _lanes_of(f.tensor, f.target)
        self.rows, self.columns = self.roles.extents[1], self.roles.extents[2].evaluate({})
        self.depth, type = self.contract.extents[-1].evaluate({}), self.contract.result.type
        left = f.buffers[self.contract.lhs.source]
        self.left_factor = LeftFactor(f, self.contract, left, self.depth, self.lanes)
        self.zero = f.b.constant(0, VectorType(type, [self.lanes]))
        self.sums = f.b.scratch(type, self.columns * BLOCK, "sums")

    def emit(self) -> None:
        b, rows, height = self.b, self.rows, self.height
        with self.f.each_task() as (batch, block):
            first, count = block * BLOCK, block_length(rows, block, BLOCK)
            with b.loop(ceil_div(count, height), "tile") as tile:
                # A last tile repeats the last row, and the extra sums are never read.
                own = [minimum(first + tile * height + r, rows - 1) for r in range(height)]
                points = [self._once(self.roles.at(batch, b.let(row, rows))) for row in own]
                self._add_up(self._multiply(batch, points), tile * height)
            with b.loop(self.columns, "column") as column:
                for v in b.vectors(count, self.lanes):
                    total = b.load(self.sums, column * BLOCK + v.position, v)
                    body = self.f.at(self.roles.at(batch, first + v.position, column), v)
                    body.given(self.contract.result, total).store_result()

    def _multiply(self, batch: Expr, rows: Sequence[Point]) -> Sequence[SSAValue]:
        """A vector of partial sums for each column, and then each row."""
        b, (*taps, k), n = self.b, self.contract.axes, self.lanes
        columns = [self.roles.at(batch, column=column) for column in range(self.columns)]

        def one_tap(tap: Expr, totals: Sequence[SSAValue]) -> Sequence[SSAValue]:
            window = self._once(unflatten(tap, taps))
            readers = [self.left_factor.reader(row | window) for row in rows]

            def step(v: Lanes, sums: Sequence[SSAValue]) -> list[SSAValue]:
                left, running = [read(v) for read in readers], iter(sums)
                bodies = (self.f.at(column | window | {k: v.position}, v) for column in columns)
                right = [body[self.contract.rhs.result] for body in bodies]
                return [self._add_product(x, y, next(running), v) for y in right for x in left]

            return fold_vectors(b, self.depth, n, totals, step)

        zeros = [self.zero] * len(rows) * self.columns
        return b.fold(product(self.contract.extents[:-1]), zeros, one_tap, "tap")

    def _add_product(self, x: SSAValue, y: SSAValue, total: SSAValue, lanes: Lanes) -> SSAValue:
        """A factor that does not vary along the run is not 0 in masked lanes, so they are kept."""
        added = self.b.fma(x, y, total)
        return added if lanes.mask is None else self.b.select(lanes.mask, added, total)

    def _add_up(self, partial_sums: Sequence[SSAValue], first: Expr) -> None:
        """Adds up the lanes of a tile's sums, a square at a time, and stores them by columns."""
        b, n, width = self.b, self.lanes, min(self.height, self.lanes)
        slot = b.lanes(0, width, width)
        for start in range(0, len(partial_sums), n):
            square = partial_sums[start : start + n]
            totals = b.totals([*square, *[self.zero] * (n - len(square))])
            for lane in range(0, len(square), width):
                column, row = divmod(start + lane, self.height)
                part = b.shuffle(totals, totals, range(lane, lane + width))
                b.store(part, self.sums, column * BLOCK + first + row + slot.lane, slot)

    def _once(self, point: Point) -> Point:
        return {axis: self.b.let(at, extent_of(axis)) for axis, at in point.items()}
