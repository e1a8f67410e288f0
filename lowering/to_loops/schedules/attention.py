"""The schedule for attention: blockwise, with an online softmax, and no matrix of scores.

Each lane is one query. So the softmax needs no sums across lanes, and keys and values are read as
broadcast scalars, in whatever layout they have. Only the queries and the results are transposed.

    for each task: a block of queries
        for each block of keys, up to the last key that one of these queries sees
            scores  = keys @ queries
            weights = exp(scores - the largest score so far)
            sums    = sums * (the correction for a new largest score) + values @ weights
        store sums / (the total of the weights), through the epilogue
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from xdsl.dialects.builtin import VectorType
from xdsl.ir import SSAValue

from ....dialects.index import Expr, Index, at_most, ceil_div, minimum, unequal
from ....dialects.kernel import AttentionOp, MapOp
from ...kernel.axes import ProductAxes
from ..builder import Lanes, Tasks
from .body import KernelFunction
from .combiners import shift_for, weight_of
from .decode_attention import may_decode, schedule_decode_attention
from .masked_keys import visible_keys
from .tiles import PORTS, multiply, piece_length, tile_height, tile_rows, tile_variants

# A block's scores stay in the first-level cache.
MOST_KEYS_PER_BLOCK = 144
# Two registers of queries fill the multiply-add ports. More would be padding in short sequences.
REGISTERS_PER_ROW = 2


def schedule_attention(f: KernelFunction, kernel: MapOp, attention: AttentionOp) -> None:
    b, queries = f.b, ProductAxes.of(kernel).extents[1]
    if not may_decode(kernel):
        return _Attention(f, kernel, attention).emit()
    is_many, tasks = minimum(unequal(queries, 1) + 1, 1), Tasks(Expr(), Expr())
    if queries != 1:
        with b.when(b.compare("ne", b.index(queries), 1)):
            _Attention(f, kernel, attention).emit()
        tasks, b.task_split = b.task_split or tasks, None
    with b.when(b.compare("eq", b.index(queries), 1)), b.tasks(1, cycles=1):
        schedule_decode_attention(f, kernel, attention)
    b.task_split = Tasks(tasks.count * is_many + 1 - is_many, tasks.cycles)


class _Attention:
    def __init__(self, f: KernelFunction, kernel: MapOp, attention: AttentionOp) -> None:
        self.f, self.b, self.attention, self.similarity = f, f.b, attention, attention.similarity
        self.roles = ProductAxes.of(kernel)
        self.batches, self.queries, self.features = self.roles.extents
        self.keys, self.depth = attention.extents[0], self.similarity.extents[0]

        self.lanes = f.target.lanes(attention.rhs.source_type.dtype)
        self.registers = 1 if at_most(self.queries, self.lanes) else REGISTERS_PER_ROW
        self.width = self.registers * self.lanes
        self.height = tile_height(f.target, self.registers)
        self.block_keys = MOST_KEYS_PER_BLOCK // self.height * self.height
        self.row = self.b.lanes(0, self.width, self.width)
        self.vector = VectorType(attention.result.type, [self.width])
        self.zero = self.b.constant(0, self.vector)

        self.transposed = self._scratch("queries", self.depth)
        self.scores = self._scratch("scores", self.block_keys + 1)
        self.sums = self._scratch("sums", self.features)
        self.square = self.b.scratch(attention.result.type, self.lanes**2, "square")

    def emit(self) -> None:
        b, blocks = self.b, ceil_div(self.queries, self.width)
        cycles = self.keys * ceil_div((self.depth + self.features) * self.registers, PORTS)
        with b.tasks(self.batches, blocks, cycles=cycles) as (batch, block):
            first, present = block * self.width, piece_length(self.queries, block, self.width)
            queries = b.lanes(first, self.width, present)
            self._transpose_queries(batch, first)
            seen = visible_keys(self.f, self.roles, self.attention, batch, queries, first, present)
            needed = self.keys
            if seen is not None:  # in whole tiles
                whole = ceil_div(seen, self.height) * self.height
                needed = b.let(minimum(whole, self.keys), self.keys + 1)
            with b.loop(self.features, "feature") as feature:
                self._store(self.zero, self.sums, feature)

            def add_keys(key_block: Expr, state: Sequence[SSAValue]) -> list[SSAValue]:
                first_key = key_block * self.block_keys
                keys = piece_length(needed, key_block, self.block_keys)
                previous, total = state
                self._multiply_keys(batch, first_key, keys)
                largest = self._score(batch, queries, first_key, keys, previous)
                shift = shift_for(b, largest)
                correction = weight_of(b, b.sub(previous, shift))
                total = b.fma(total, correction, self._exponentiate(keys, shift))
                self._multiply_values(batch, first_key, keys, correction)
                return [largest, total]

            nothing = [b.constant(-math.inf, self.vector), self.zero]
            _, total = b.fold(ceil_div(needed, self.block_keys), nothing, add_keys, "key_block")
            self._finish(batch, first, present, total)

    def _transpose_queries(self, batch: Expr, first: Expr) -> None:
        """Lanes past the last query repeat it, and their results are dropped."""
        b, n, (k,) = self.b, self.lanes, self.similarity.axes
        with b.loop(self.registers, "register") as register:
            rows = [minimum(first + register * n + r, self.queries - 1) for r in range(n)]
            points = [self.roles.at(batch, b.let(row, self.queries)) for row in rows]
            for v in b.vectors(self.depth, n):
                bodies = (self.f.at(point | {k: v.position}, v) for point in points)
                square = [b.splat(body[self.similarity.lhs.result], n) for body in bodies]
                for step, column in enumerate(b.transpose(square)):
                    offset = (v.position - v.lane + step) * self.width + register * n
                    b.store(column, self.transposed, offset + v.lane, replace(v, mask=None))

    def _multiply_keys(self, batch: Expr, first_key: Expr, keys: Expr) -> None:
        b = self.b
        with b.loop(ceil_div(keys, self.height), "key_tile") as t:
            first = t * self.height
            for tall in tile_variants(b, keys - first, self.keys, self.height):
                rows = tile_rows(b, first_key + first, tall, self.keys)

                def elements(k: Expr) -> list[SSAValue]:
                    point = self.roles.at(batch) | {self.similarity.axes[0]: k}
                    bodies = (self.f.at(point | {self.attention.axes[0]: row}) for row in rows)
                    return [body[self.similarity.rhs.result] for body in bodies]

                products = self._tile(self.depth, tall, elements, self.transposed)
                for r, product in enumerate(products):
                    self._store(product, self.scores, first + r)

    def _score(
        self, batch: Expr, queries: Lanes, first_key: Expr, keys: Expr, previous: SSAValue
    ) -> SSAValue:
        """Scale and mask the products, in place. Returns the largest score so far."""

        def step(key: Expr, largest: Sequence[SSAValue]) -> list[SSAValue]:
            point = self.roles.at(batch, queries.position) | {
                self.attention.axes[0]: first_key + key
            }
            body = self.f.at(point, queries).given(
                self.similarity.result, self._load(self.scores, key)
            )
            score = body[self.attention.yielded[0]]
            self._store(score, self.scores, key)
            return [self.b.at_least(largest[0], score)]  # a NaN is passed over here, and met by exp

        return self.b.fold(keys, [previous], step, "key")[0]

    def _exponentiate(self, keys: Expr, shift: SSAValue) -> SSAValue:
        """Turn the scores into weights, in place. Returns their total.

        It takes two keys at once, since each step of exp waits for the one before.
        """
        b, both = self.b, range(2 * self.width)
        pair, shifts = b.lanes(0, len(both), len(both)), b.shuffle(shift, shift, both)
        if keys % 2 != 0:
            self._store(b.constant(-math.inf, self.vector), self.scores, keys)

        def step(n: Expr, total: Sequence[SSAValue]) -> list[SSAValue]:
            offset = n * pair.width + pair.lane
            weights = weight_of(b, b.sub(b.load(self.scores, offset, pair), shifts))
            b.store(weights, self.scores, offset, pair)
            return [b.add(total[0], weights)]

        (totals,) = b.fold(ceil_div(keys, 2), [b.constant(0, shifts.type)], step, "pair")
        halves = both[: self.width], both[self.width :]
        return b.add(*(b.shuffle(totals, totals, half) for half in halves))

    def _multiply_values(
        self, batch: Expr, first_key: Expr, keys: Expr, correction: SSAValue
    ) -> None:
        b = self.b
        with b.loop(ceil_div(self.features, self.height), "feature_tile") as t:
            first = t * self.height
            for tall in tile_variants(b, self.features - first, self.features, self.height):
                rows = tile_rows(b, first, tall, self.features)

                def elements(key: Expr) -> list[SSAValue]:
                    point = {self.attention.axes[0]: first_key + key}
                    bodies = (self.f.at(self.roles.at(batch, column=row) | point) for row in rows)
                    return [body[self.attention.rhs.result] for body in bodies]

                added = self._tile(keys, tall, elements, self.scores)
                for row, part in zip(rows, added, strict=True):
                    self._store(b.fma(self._load(self.sums, row), correction, part), self.sums, row)

    def _finish(self, batch: Expr, first: Expr, present: Expr, total: SSAValue) -> None:
        b, n = self.b, self.lanes
        scale = b.div(1, total)
        if self.attention.safe:
            scale = b.select(b.compare("oeq", total, 0), 0, scale)
        with b.loop(self.features, "feature") as feature:
            self._store(b.mul(self._load(self.sums, feature), scale), self.sums, feature)
        with b.loop(ceil_div(present, n), "register") as register:
            for v in b.vectors(self.features, n):
                whole, start = replace(v, mask=None), (v.position - v.lane) * self.width
                offsets = (start + step * self.width + register * n + v.lane for step in range(n))
                square = [b.load(self.sums, offset, whole) for offset in offsets]
                for q, row in enumerate(b.transpose(square)):
                    b.store(row, self.square, q * n + v.lane, whole)
                with b.loop(piece_length(present, register, n), "query") as q:
                    query = b.let(first + register * n + q, self.queries)
                    body = self.f.at(self.roles.at(batch, query, v.position), v)
                    average = b.load(self.square, q * n + v.lane, whole)
                    body.given(self.attention.result, average).store_result()

    def _tile(
        self, depth: Expr, height: int, scalars: Callable[[Expr], list[SSAValue]], scratch: SSAValue
    ) -> Sequence[SSAValue]:
        zeros = [self.zero] * height
        return multiply(self.b, depth, zeros, scalars, lambda k: [self._load(scratch, k)])

    def _scratch(self, name: str, rows: Index) -> SSAValue:
        count = (ceil_div(rows, self.lanes) * self.lanes).constant  # transposed in whole squares
        assert count is not None, "a fused head has a static size"
        return self.b.scratch(self.attention.result.type, count * self.width, name)

    def _load(self, scratch: SSAValue, row: Expr) -> SSAValue:
        return self.b.load(scratch, row * self.width + self.row.lane, self.row)

    def _store(self, value: SSAValue, scratch: SSAValue, row: Expr) -> None:
        self.b.store(value, scratch, row * self.width + self.row.lane, self.row)
