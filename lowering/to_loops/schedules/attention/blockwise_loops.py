"""Attention for many queries: blockwise, with an online softmax, and no matrix of scores.

Each lane is one query. So the softmax needs no sums across lanes, and keys and values are read as
broadcast scalars, in whatever layout they have. Only the queries and the results are transposed.

    for each task: a block of queries
        for each block of keys, from the first to the last that one of these queries sees
            scores  = keys @ queries
            weights = exp(scores - the largest score so far)
            sums    = sums * (the correction for a new largest score) + values @ weights
        store sums / (the total of the weights), through the epilogue
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from xdsl.ir import SSAValue

from .....dialects.index import Expr, Index, ceil_div, minimum
from .....dialects.kernel import AttentionOp, LoadOp, TensorOp
from ....kernel.axes import Axes, Point, ProductAxes
from ...builder import Lanes
from ..function import KernelFunction
from ..tiles import OuterProduct, TileDriver, block_length
from .masked_keys import visible_keys
from .softmax import OnlineSoftmax

# Each is transposed into a block as large as that of the scores.
MOST_BIASES = 2

Reader: TypeAlias = Callable[[Point, Lanes], SSAValue]
"""Loads a vector of what belongs to the query at a point."""


def attention_of(kernel: TensorOp) -> AttentionOp:
    assert isinstance(kernel.product, AttentionOp)
    return kernel.product


class BlockwiseLoops:
    def __init__(
        self, f: KernelFunction, microkernel: str, tile: tuple[int, int], block: int
    ) -> None:
        self.f, self.b, self.attention = f, f.b, attention_of(f.tensor)
        self.similarity, type = self.attention.similarity, self.attention.result.type
        self.roles = ProductAxes.of(f.kernel)
        _, self.queries, self.features = self.roles.extents
        self.keys, self.depth = self.attention.extents[0], self.similarity.extents[0]

        (height, self.width), self.block_keys = tile, block
        self.lanes = f.target.lanes(self.attention.rhs.source_type.dtype)
        self.driver = TileDriver.of(f.b, microkernel, height, self.width)
        self.softmax = OnlineSoftmax(f.b, type, self.width, self.block_keys, across_lanes=False)
        self.row = self.b.lanes(0, self.width, self.width)

        self.transposed = self._scratch("queries", self.depth)
        self.scores = self.b.scratch(type, self.softmax.block_elements, "scores")
        self.sums = self._scratch("sums", self.features)
        self.square = self.b.scratch(type, self.lanes**2, "square")
        self.biases = {load: self._scratch("bias", self.block_keys) for load in self._biases()}

    def _biases(self) -> list[LoadOp]:
        """The loads in a score that run along the keys, and would be gathered across queries."""
        axes, attention = Axes(), self.attention
        key, type = axes[attention.axes[0]], attention.result.type
        return [
            op
            for op in attention.block.ops
            if isinstance(op, LoadOp) and op is not attention.rhs and op.result.type == type
            if not op.is_lookup and axes.offset(op).stride(key) == 1
            if any(axes.offset(op).stride(axes[row]) not in (0, 1) for row in self.roles.rows[-1:])
        ][:MOST_BIASES]

    def emit(self) -> None:
        b, attention, height = self.b, self.attention, self.driver.height
        with self.f.each_task() as (batch, block):
            first, present = block * self.width, block_length(self.queries, block, self.width)
            queries = b.lanes(first, self.width, present)
            self._load_queries(batch, first)
            seen = visible_keys(self.f, self.roles, attention, batch, queries, first, present)
            start, needed = Expr(), self.keys
            if seen is not None:  # in whole tiles
                start = b.let(seen[0] // height * height, self.keys + 1)
                end = minimum(ceil_div(seen[1], height) * height, self.keys)
                needed = b.let(end - start, self.keys + 1)
            with b.loop(self.features, "feature") as feature:
                self._store(b.constant(0, self.softmax.vector), self.sums, feature)

            def add_keys(key_block: Expr, state: Sequence[SSAValue]) -> list[SSAValue]:
                first_key = start + key_block * self.block_keys
                keys = block_length(needed, key_block, self.block_keys)

                def score(key: Expr) -> SSAValue:
                    at = self.roles.at(batch, queries.position) | {
                        attention.axes[0]: first_key + key
                    }
                    product = self._load(self.scores, key)
                    body = self.f.at(at, queries).given(self.similarity.result, product)
                    for load, bias in self.biases.items():
                        body.given(load.result, self._load(bias, key))
                    return body[attention.yielded[0]]

                for load, bias in self.biases.items():
                    read = self._reader(load, attention.axes[0], first_key)
                    self._transpose(read, batch, first, keys, bias)
                self._multiply_keys(batch, first_key, keys)
                state, correction = self.softmax.add_block(state, keys, score, self.scores)
                self._multiply_values(batch, first_key, keys, correction)
                return state

            blocks = ceil_div(needed, self.block_keys)
            _, total = b.fold(blocks, self.softmax.start(), add_keys, "key_block")
            self._finish(batch, first, present, total)

    def _load_queries(self, batch: Expr, first: Expr) -> None:
        read = self._reader(self.similarity.lhs, self.similarity.axes[0], Expr())
        self._transpose(read, batch, first, self.depth, self.transposed)

    def _reader(self, load: LoadOp, axis: SSAValue, start: Expr) -> Reader:
        def read(point: Point, v: Lanes) -> SSAValue:
            body = self.f.at(point | {axis: start + v.position}, v)
            return self.b.splat(body[load.result], v.width)

        return read

    def _transpose(
        self, read: Reader, batch: Expr, first: Expr, count: Expr, scratch: SSAValue
    ) -> None:
        """Copies `count` steps of what is read into scratch, with a query in each lane.

        Lanes past the last query repeat it, and their results are dropped.
        """
        b, n = self.b, self.lanes
        with b.loop(self.width // n, "register") as register:
            rows = [minimum(first + register * n + r, self.queries - 1) for r in range(n)]
            points = [self.roles.at(batch, b.let(row, self.queries)) for row in rows]
            for v in b.vectors(count, n):
                square = [read(point, v) for point in points]
                for step, column in enumerate(b.transpose(square)):
                    offset = (v.position - v.lane + step) * self.width + register * n
                    b.store(column, scratch, offset + v.lane, replace(v, mask=None))

    def _multiply_keys(self, batch: Expr, first_key: Expr, keys: Expr) -> None:
        def element(key: Expr, k: Expr) -> SSAValue:
            point = self.roles.at(batch) | {self.similarity.axes[0]: k, self.attention.axes[0]: key}
            return self.f.at(point)[self.similarity.rhs.result]

        for tile in self.driver.tiles(first_key, keys, self.keys):
            for rows in tile.variants():
                products = self._multiply(self.depth, rows, element, self.transposed)
                for r, product in enumerate(products):
                    self._store(product, self.scores, tile.number * self.driver.height + r)

    def _multiply_values(
        self, batch: Expr, first_key: Expr, keys: Expr, correction: SSAValue
    ) -> None:
        def element(feature: Expr, key: Expr) -> SSAValue:
            point = self.roles.at(batch, column=feature) | {self.attention.axes[0]: first_key + key}
            return self.f.at(point)[self.attention.rhs.result]

        self._add_to_sums(keys, element, correction)

    def _add_to_sums(
        self, steps: Expr, element: Callable[[Expr, Expr], SSAValue], correction: SSAValue
    ) -> None:
        for tile in self.driver.tiles(0, self.features, self.features):
            for rows in tile.variants():
                added = self._multiply(steps, rows, element, self.scores)
                for row, part in zip(rows, added, strict=True):
                    sums = self.b.fma(self._load(self.sums, row), correction, part)
                    self._store(sums, self.sums, row)

    def _finish(self, batch: Expr, first: Expr, present: Expr, total: SSAValue) -> None:
        b, n = self.b, self.lanes
        scale = self.softmax.scale(total, self.attention.safe is not None)
        with b.loop(self.features, "feature") as feature:
            self._store(b.mul(self._load(self.sums, feature), scale), self.sums, feature)
        with b.loop(ceil_div(present, n), "register") as register:
            for v in b.vectors(self.features, n):
                whole, start = replace(v, mask=None), (v.position - v.lane) * self.width
                offsets = (start + step * self.width + register * n + v.lane for step in range(n))
                square = [b.load(self.sums, offset, whole) for offset in offsets]
                for q, row in enumerate(b.transpose(square)):
                    b.store(row, self.square, q * n + v.lane, whole)
                with b.loop(block_length(present, register, n), "query") as q:
                    query = b.let(first + register * n + q, self.queries)
                    body = self.f.at(self.roles.at(batch, query, v.position), v)
                    average = b.load(self.square, q * n + v.lane, whole)
                    body.given(self.attention.result, average).store_result()

    def _multiply(
        self,
        depth: Expr,
        rows: Sequence[Expr],
        element: Callable[[Expr, Expr], SSAValue],
        scratch: SSAValue,
    ) -> Sequence[SSAValue]:
        """For each row, the sum over k of `element(row, k)` times row k of `scratch`."""

        def factors(k: Expr) -> list[OuterProduct]:
            vector = self._load(scratch, k)
            return [([element(row, k) for row in rows], [vector])]

        return self.driver.multiply(depth, [self.driver.zero] * len(rows), factors)

    def _scratch(self, name: str, rows: Index) -> SSAValue:
        count = (ceil_div(rows, self.lanes) * self.lanes).constant  # transposed in whole squares
        assert count is not None, "a fused head has a static size"
        return self.b.scratch(self.attention.result.type, count * self.width, name)

    def _load(self, scratch: SSAValue, row: Expr) -> SSAValue:
        return self.b.load(scratch, row * self.width + self.row.lane, self.row)

    def _store(self, value: SSAValue, scratch: SSAValue, row: Expr) -> None:
        self.b.store(value, scratch, row * self.width + self.row.lane, self.row)
