"""The schedule for attention: blockwise, with an online softmax, and no matrix of scores.

Each lane is one query. So the softmax needs no sums across lanes, and keys and values are read as
broadcast scalars, in whatever layout they have. Only the queries and the results are transposed.

    for each task: a few vectors of queries
        for each block of keys
            scores  = keys @ queries
            weights = exp(scores - the largest score so far)
            sums    = sums * (the correction for a new largest score) + values @ weights
        store sums / (the total of the weights), through the epilogue
"""

import math
from collections.abc import Sequence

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

# A block's scores, this many times a task's queries, stay in the first-level cache. Every
# tile height that two vectors allow divides it, so only the last block has a short tile.
KEYS_PER_BLOCK = 120
# Two vectors of queries fill the multiply-add ports, and more would be padding in short sequences.
VECTORS = 2


def schedule_attention(f: KernelFunction, kernel: MapOp, attend: AttendOp) -> None:
    _Attention(f, kernel, attend).emit()


class _Attention:
    def __init__(self, f: KernelFunction, kernel: MapOp, attend: AttendOp) -> None:
        self.f, self.b, self.attend, self.similarity = f, f.b, attend, attend.similarity
        self.roles = ProductAxes.of(kernel)
        self.batches, self.queries, self.features = self.roles.extents
        self.keys, self.depth = attend.extents[0], self.similarity.extents[0]
        self.lanes = f.target.lanes(attend.rhs.source_type.dtype)
        self.width = VECTORS * self.lanes
        self.height = tile_height(f.target, VECTORS)
        self.vector = VectorType(attend.result.type, [self.lanes])
        self.across = [self.b.lanes(v * self.lanes, self.lanes, self.lanes) for v in range(VECTORS)]

        def scratch(name: str, rows: Index) -> SSAValue:
            count = Expr.of(rows).constant
            assert count is not None, "a fused head has a static size"
            return self.b.scratch(attend.result.type, count * self.width, name)

        self.transposed = scratch("queries", self.depth)
        self.scores = scratch("scores", KEYS_PER_BLOCK + self.height)
        self.sums = scratch("sums", self.features)
        self.largest, self.total = scratch("largest", 1), scratch("total", 1)
        self.correction = scratch("correction", 1)

    def emit(self) -> None:
        b, blocks = self.b, ceil_div(self.queries, self.width)
        cycles = self.keys * (self.depth + self.features) * (VECTORS // PORTS)
        with b.tasks(self.batches, blocks, cycles=cycles) as (batch, block):
            first, present = block * self.width, piece_length(self.queries, block, self.width)
            self._transpose_queries(batch, first, present)
            self._fill(self.sums, self.features, 0)
            self._fill(self.largest, 1, -math.inf)
            self._fill(self.total, 1, 0)
            self._fill(self.correction, 1, 0)
            with b.loop(ceil_div(self.keys, KEYS_PER_BLOCK), "key_block") as key_block:
                first_key = key_block * KEYS_PER_BLOCK
                keys = piece_length(self.keys, key_block, KEYS_PER_BLOCK)
                self._score(batch, first_key, keys)
                with b.loop(ceil_div(present, self.lanes), "vector") as v:
                    queries = b.lanes(first + v * self.lanes, self.lanes, self._from(v, present))
                    self._weigh(
                        batch,
                        queries,
                        b.lanes(v * self.lanes, self.lanes, self.lanes),
                        first_key,
                        keys,
                    )
                self._accumulate(batch, first_key, keys)
            self._finish(batch, first, present)

    def _from(self, vector: Expr, present: Expr) -> Index:
        return self.lanes if self.queries % self.lanes == 0 else present - vector * self.lanes

    def _fill(self, scratch: SSAValue, rows: Index, number: float) -> None:
        for v in self.b.vectors(rows * self.width, self.lanes):
            self.b.store(self.b.constant(number, self.vector), scratch, v.position, v)

    def _row(self, scratch: SSAValue, row: Index) -> list[SSAValue]:
        return [self.b.load(scratch, row * self.width + v.position, v) for v in self.across]

    def _set_row(self, scratch: SSAValue, row: Index, values: Sequence[SSAValue]) -> None:
        for v, value in zip(self.across, values, strict=True):
            self.b.store(value, scratch, row * self.width + v.position, v)

    def _exp(self, x: SSAValue) -> SSAValue:
        single = self.vector.element_type == f32
        return exp_of_nonpositive(self.b, x) if single else self.b.apply(ops.ExpOp, x)

    def _transpose_queries(self, batch: Expr, first: Expr, present: Expr) -> None:
        b = self.b
        if present != self.width:
            self._fill(self.transposed, self.depth, 0)
        with b.loop(present, "query") as q, b.loop(self.depth, "k") as k:
            point = self.roles.at(batch, first + q) | {self.similarity.axes[0]: k}
            b.store(
                self.f.at(point)[self.similarity.lhs.result], self.transposed, k * self.width + q
            )

    def _score(self, batch: Expr, first_key: Expr, keys: Expr) -> None:
        b, zero = self.b, self.b.constant(0, self.vector)
        with b.loop(ceil_div(keys, self.height), "key_tile") as t:
            first = t * self.height
            for tall in tile_variants(b, keys - first, self.keys, self.height):
                rows = tile_rows(b, first_key + first, tall, self.keys)

                def left(k: Expr) -> list[SSAValue]:
                    point = self.roles.at(batch) | {self.similarity.axes[0]: k}
                    key = self.similarity.rhs.result
                    return [self.f.at(point | {self.attend.axes[0]: row})[key] for row in rows]

                start = [[zero] * VECTORS] * tall
                totals = multiply(
                    b, self.depth, start, left, lambda k: self._row(self.transposed, k)
                )
                for r, sums in enumerate(totals):
                    self._set_row(self.scores, first + r, sums)

    def _weigh(self, batch: Expr, queries: Lanes, v: Lanes, first_key: Expr, keys: Expr) -> None:
        """Turn one vector of queries' products into weights, in place."""
        b = self.b

        def adjust(key: Expr, largest: Sequence[SSAValue]) -> list[SSAValue]:
            slot = key * self.width + v.position
            point = self.roles.at(batch, queries.position) | {self.attend.axes[0]: first_key + key}
            body = self.f.at(point, queries).given(
                self.similarity.result, b.load(self.scores, slot, v)
            )
            score = body[self.attend.yielded[0]]
            b.store(score, self.scores, slot, v)
            return [b.at_least(largest[0], score)]  # a NaN is passed over here, and met by exp

        previous = b.load(self.largest, v.position, v)
        (largest,) = b.fold(keys, [previous], adjust, "key")
        # While every key is masked there is nothing to subtract, and -inf - -inf would be NaN.
        shift = b.select(b.compare("oeq", largest, -math.inf), 0, largest)
        correction = self._exp(b.sub(previous, shift))

        def exponentiate(key: Expr, total: Sequence[SSAValue]) -> list[SSAValue]:
            slot = key * self.width + v.position
            weight = self._exp(b.sub(b.load(self.scores, slot, v), shift))
            b.store(weight, self.scores, slot, v)
            return [b.add(total[0], weight)]

        (added,) = b.fold(keys, [b.constant(0, self.vector)], exponentiate, "key")
        b.store(
            b.fma(b.load(self.total, v.position, v), correction, added), self.total, v.position, v
        )
        b.store(largest, self.largest, v.position, v)
        b.store(correction, self.correction, v.position, v)

    def _accumulate(self, batch: Expr, first_key: Expr, keys: Expr) -> None:
        b, correction = self.b, self._row(self.correction, 0)
        with b.loop(ceil_div(self.features, self.height), "feature_tile") as t:
            first = t * self.height
            for tall in tile_variants(b, self.features - first, self.features, self.height):
                rows = tile_rows(b, first, tall, self.features)
                start = [list(map(b.mul, self._row(self.sums, row), correction)) for row in rows]

                def left(key: Expr) -> list[SSAValue]:
                    point = {self.attend.axes[0]: first_key + key}
                    points = (self.roles.at(batch, column=row) | point for row in rows)
                    return [self.f.at(p)[self.attend.rhs.result] for p in points]

                totals = multiply(b, keys, start, left, lambda key: self._row(self.scores, key))
                for row, sums in zip(rows, totals, strict=True):
                    self._set_row(self.sums, row, sums)

    def _finish(self, batch: Expr, first: Expr, present: Expr) -> None:
        b = self.b
        with b.loop(present, "query") as q:
            total = b.load(self.total, q)
            scale = b.select(b.compare("oeq", total, 0), 0, b.div(1, total))
            for v in b.vectors(self.features, self.lanes):
                average = b.mul(b.load(self.sums, v.position * self.width + q, v), scale)
                body = self.f.at(self.roles.at(batch, first + q, v.position), v)
                body.given(self.attend.result, average).store_result()
