"""The schedule for attention: blockwise, with an online softmax, and no matrix of scores.

Each lane is one query. So the softmax needs no sums across lanes, and keys and values are read as
broadcast scalars, in whatever layout they have. Only the queries and the results are transposed.

    for each task: a block of queries
        for each block of keys
            scores  = keys @ queries
            weights = exp(scores - the largest score so far)
            sums    = sums * (the correction for a new largest score) + values @ weights
        store sums / (the total of the weights), through the epilogue
"""

import math
from collections.abc import Callable, Sequence

from xdsl.dialects import math as ops
from xdsl.dialects.builtin import VectorType, f32
from xdsl.ir import SSAValue

from ...dialects.index import Expr, Index, ceil_div
from ...dialects.kernel import AttendOp, MapOp
from ..axes import ProductAxes
from ..loop_builder import Lanes
from ..vector_math import exp_of_nonpositive
from .body import KernelFunction
from .tiles import PORTS, multiply, piece_length, tile_height, tile_rows, tile_variants

# A block's scores stay in the first-level cache.
MOST_KEYS_PER_BLOCK = 144
# Two registers of queries fill the multiply-add ports. More would be padding in short sequences.
REGISTERS_PER_ROW = 2


def schedule_attention(f: KernelFunction, kernel: MapOp, attend: AttendOp) -> None:
    _Attention(f, kernel, attend).emit()


class _Attention:
    def __init__(self, f: KernelFunction, kernel: MapOp, attend: AttendOp) -> None:
        self.f, self.b, self.attend, self.similarity = f, f.b, attend, attend.similarity
        self.roles = ProductAxes.of(kernel)
        self.batches, self.queries, self.features = self.roles.extents
        self.keys, self.depth = attend.extents[0], self.similarity.extents[0]

        self.lanes = f.target.lanes(attend.rhs.source_type.dtype)
        self.width = REGISTERS_PER_ROW * self.lanes
        self.height = tile_height(f.target, REGISTERS_PER_ROW)
        self.block_keys = MOST_KEYS_PER_BLOCK // self.height * self.height
        self.row = self.b.lanes(0, self.width, self.width)
        self.vector = VectorType(attend.result.type, [self.width])
        self.zero = self.b.constant(0, self.vector)

        self.transposed = self._scratch("queries", self.depth)
        self.scores = self._scratch("scores", self.block_keys)
        self.sums = self._scratch("sums", self.features)

    def emit(self) -> None:
        b, blocks = self.b, ceil_div(self.queries, self.width)
        cycles = self.keys * (self.depth + self.features) * (REGISTERS_PER_ROW // PORTS)
        with b.tasks(self.batches, blocks, cycles=cycles) as (batch, block):
            first, present = block * self.width, piece_length(self.queries, block, self.width)
            queries = b.lanes(first, self.width, present)
            self._transpose_queries(batch, first, present)
            with b.loop(self.features, "feature") as feature:
                self._store(self.zero, self.sums, feature)

            def add_keys(key_block: Expr, state: Sequence[SSAValue]) -> list[SSAValue]:
                first_key = key_block * self.block_keys
                keys = piece_length(self.keys, key_block, self.block_keys)
                previous, total = state
                self._multiply_keys(batch, first_key, keys)
                largest = self._score(batch, queries, first_key, keys, previous)
                # While every key is masked there is nothing to subtract: -inf - -inf is NaN.
                shift = b.select(b.compare("oeq", largest, -math.inf), 0, largest)
                correction = self._exp(b.sub(previous, shift))
                total = b.fma(total, correction, self._exponentiate(keys, shift))
                self._multiply_values(batch, first_key, keys, correction)
                return [largest, total]

            nothing = [b.constant(-math.inf, self.vector), self.zero]
            _, total = b.fold(ceil_div(self.keys, self.block_keys), nothing, add_keys, "key_block")
            self._finish(batch, first, present, total)

    def _transpose_queries(self, batch: Expr, first: Expr, present: Expr) -> None:
        b = self.b
        if present != self.width:
            with b.loop(self.depth, "k") as k:
                self._store(self.zero, self.transposed, k)
        with b.loop(present, "query") as q, b.loop(self.depth, "k") as k:
            body = self.f.at(self.roles.at(batch, first + q) | {self.similarity.axes[0]: k})
            b.store(body[self.similarity.lhs.result], self.transposed, k * self.width + q)

    def _multiply_keys(self, batch: Expr, first_key: Expr, keys: Expr) -> None:
        b = self.b
        with b.loop(ceil_div(keys, self.height), "key_tile") as t:
            first = t * self.height
            for tall in tile_variants(b, keys - first, self.keys, self.height):
                rows = tile_rows(b, first_key + first, tall, self.keys)

                def elements(k: Expr) -> list[SSAValue]:
                    point = self.roles.at(batch) | {self.similarity.axes[0]: k}
                    bodies = (self.f.at(point | {self.attend.axes[0]: row}) for row in rows)
                    return [body[self.similarity.rhs.result] for body in bodies]

                products = self._tile(self.depth, tall, elements, self.transposed)
                for r, product in enumerate(products):
                    self._store(product, self.scores, first + r)

    def _score(
        self, batch: Expr, queries: Lanes, first_key: Expr, keys: Expr, previous: SSAValue
    ) -> SSAValue:
        """Scale and mask the products, in place. Returns the largest score so far."""

        def step(key: Expr, largest: Sequence[SSAValue]) -> list[SSAValue]:
            point = self.roles.at(batch, queries.position) | {self.attend.axes[0]: first_key + key}
            body = self.f.at(point, queries).given(
                self.similarity.result, self._load(self.scores, key)
            )
            score = body[self.attend.yielded[0]]
            self._store(score, self.scores, key)
            return [self.b.at_least(largest[0], score)]  # a NaN is passed over here, and met by exp

        return self.b.fold(keys, [previous], step, "key")[0]

    def _exponentiate(self, keys: Expr, shift: SSAValue) -> SSAValue:
        """Turn the scores into weights, in place. Returns their total."""

        def step(key: Expr, total: Sequence[SSAValue]) -> list[SSAValue]:
            weight = self._exp(self.b.sub(self._load(self.scores, key), shift))
            self._store(weight, self.scores, key)
            return [self.b.add(total[0], weight)]

        return self.b.fold(keys, [self.zero], step, "key")[0]

    def _multiply_values(
        self, batch: Expr, first_key: Expr, keys: Expr, correction: SSAValue
    ) -> None:
        b = self.b
        with b.loop(ceil_div(self.features, self.height), "feature_tile") as t:
            first = t * self.height
            for tall in tile_variants(b, self.features - first, self.features, self.height):
                rows = tile_rows(b, first, tall, self.features)

                def elements(key: Expr) -> list[SSAValue]:
                    point = {self.attend.axes[0]: first_key + key}
                    bodies = (self.f.at(self.roles.at(batch, column=row) | point) for row in rows)
                    return [body[self.attend.rhs.result] for body in bodies]

                added = self._tile(keys, tall, elements, self.scores)
                for row, part in zip(rows, added, strict=True):
                    self._store(b.fma(self._load(self.sums, row), correction, part), self.sums, row)

    def _finish(self, batch: Expr, first: Expr, present: Expr, total: SSAValue) -> None:
        b = self.b
        scale = b.select(b.compare("oeq", total, 0), 0, b.div(1, total))
        with b.loop(self.features, "feature") as feature:
            self._store(b.mul(self._load(self.sums, feature), scale), self.sums, feature)
        with b.loop(present, "query") as q:
            for v in b.vectors(self.features, self.lanes):
                average = b.load(self.sums, v.position * self.width + q, v)
                body = self.f.at(self.roles.at(batch, first + q, v.position), v)
                body.given(self.attend.result, average).store_result()

    def _tile(
        self, depth: Expr, height: int, scalars: Callable[[Expr], list[SSAValue]], scratch: SSAValue
    ) -> Sequence[SSAValue]:
        zeros = [self.zero] * height
        return multiply(self.b, depth, zeros, scalars, lambda k: [self._load(scratch, k)])

    def _scratch(self, name: str, rows: Index) -> SSAValue:
        count = Expr.of(rows).constant
        assert count is not None, "a fused head has a static size"
        return self.b.scratch(self.attend.result.type, count * self.width, name)

    def _load(self, scratch: SSAValue, row: Expr) -> SSAValue:
        return self.b.load(scratch, row * self.width + self.row.lane, self.row)

    def _store(self, value: SSAValue, scratch: SSAValue, row: Expr) -> None:
        self.b.store(value, scratch, row * self.width + self.row.lane, self.row)

    def _exp(self, x: SSAValue) -> SSAValue:
        single = self.vector.element_type == f32
        return exp_of_nonpositive(self.b, x) if single else self.b.apply(ops.ExpOp, x)
