"""The loops of both attention schedules, where the products multiply bfloat16."""

from collections.abc import Callable, Sequence
from itertools import product

from xdsl.dialects.builtin import i32
from xdsl.ir import SSAValue

from .....dialects.index import Expr, ceil_div, minimum
from ....kernel.axes import Point
from ...builder import Lanes, LoopBuilder
from ...emitter import lanes_of
from ..body import VECTORS_IN_FLIGHT
from ..function import KernelFunction
from ..tiles import OuterProduct, TileDriver
from .bf16 import Bf16Softmax, Factors, Values
from .blockwise_loops import BlockwiseLoops
from .decode_loops import KEYS_PER_BLOCK, DecodeLoops

# The lanes in 128 bits. Shuffles that stay within those, or move them whole, are the cheapest.
GROUP = 4
GROUPS_PER_BLOCK = KEYS_PER_BLOCK // GROUP


class Bf16BlockwiseLoops(BlockwiseLoops):
    """Each block's keys and values are packed first, which also brings them into the cache."""

    def __init__(
        self, f: KernelFunction, microkernel: str, tile: tuple[int, int], block: int
    ) -> None:
        super().__init__(f, microkernel, tile, block)
        self.factors = factors = Factors(self, microkernel)
        self.words, self.register = factors.words, f.b.lanes(0, self.lanes, self.lanes)
        self.driver = TileDriver.of(f.b, microkernel, tile[0], self.lanes)
        self.softmax = Bf16Softmax(self.words, self.width, block, across_lanes=False)
        self.key_words = factors.depth_registers * self.lanes
        self.value_words = ceil_div(self.features, factors.span).evaluate({}) * factors.span
        most = max(block * self.key_words, -(-block // 2) * self.value_words)
        self.packed = f.b.scratch(i32, most, "packed")

    def _load_queries(self, batch: Expr, first: Expr) -> None:
        def read(point: Point, v: Lanes) -> SSAValue:
            return self.factors.features(self.similarity.lhs, point, 2 * (v.position - v.lane))

        self._transpose(read, batch, first, Expr.of(self.key_words), self.b.words(self.transposed))

    def _multiply_keys(self, batch: Expr, first_key: Expr, keys: Expr) -> None:
        b, factors, height = self.b, self.factors, self.driver.height
        with b.loop(keys, "key") as n, b.loop(factors.depth_registers, unroll=True) as part:
            point = self.roles.at(batch) | {self.attention.axes[0]: b.let(first_key + n, self.keys)}
            words = factors.features(self.similarity.rhs, point, part * factors.span)
            self._pack(words, n * self.key_words + part * self.lanes)

        def element(key: Expr, k: Expr) -> SSAValue:
            return b.load(self.packed, key * self.key_words + k)

        with b.loop(ceil_div(keys, height), "tile") as tile:  # the rows past the last are dropped
            rows = [tile * height + r for r in range(height)]
            products = self._multiply(ceil_div(self.depth, 2), rows, element, self.transposed)
            for row, scores in zip(rows, products, strict=True):
                self._store(scores, self.scores, row)

    def _multiply_values(
        self, batch: Expr, first_key: Expr, keys: Expr, correction: SSAValue
    ) -> None:
        b, span = self.b, self.factors.span

        def pack(pair: Expr, values: Values, _: Sequence[SSAValue]) -> list[SSAValue]:
            with b.loop(self.value_words // span, unroll=True) as part:
                for n, words in enumerate(values(batch, part * span)):
                    self._pack(words, pair * self.value_words + part * span + n * self.lanes)
            return []

        def element(feature: Expr, pair: Expr) -> SSAValue:
            return b.load(self.packed, pair * self.value_words + feature)

        self.factors.fold_values(first_key, keys, [], pack)
        self._add_to_sums(ceil_div(keys, 2), element, correction)

    def _multiply(
        self,
        depth: Expr,
        rows: Sequence[Expr],
        element: Callable[[Expr, Expr], SSAValue],
        scratch: SSAValue,
    ) -> Sequence[SSAValue]:
        b, v, count = self.b, self.register, self.width // self.lanes

        def factors(k: Expr) -> list[OuterProduct]:
            places = (k * self.width + n * self.lanes + v.lane for n in range(count))
            vectors = [b.load(b.words(scratch), place, v) for place in places]
            return [([element(row, k) for row in rows], vectors)]

        sums = self.driver.multiply(depth, [self.driver.zero] * count * len(rows), factors)
        return [self.words.joined(sums[n : n + count]) for n in range(0, len(sums), count)]

    def _pack(self, words: SSAValue, offset: Expr) -> None:
        self.b.store(words, self.packed, offset + self.register.lane, self.register)


class Bf16DecodeLoops(DecodeLoops):
    """Nothing is widened: each instruction takes two features of a key, or two keys of a value."""

    def _prepare(self) -> None:
        self.factors = factors = Factors(self, self.microkernel)
        self.words, vectors = factors.words, KEYS_PER_BLOCK // self.lanes
        self.softmax = Bf16Softmax(self.words, self.lanes, vectors, across_lanes=True)
        row = self.sharing * self.lanes  # a register for each head
        self.queries = self.b.scratch(i32, factors.depth_registers * row, "queries")
        self.products = self.b.scratch(self.type, GROUPS_PER_BLOCK * row, "products")

    def _load_queries(self, first_head: Expr) -> None:
        b, factors = self.b, self.factors
        with b.loop(self.sharing, "head") as member, b.loop(factors.depth_registers) as part:
            point = self._at(first_head + member, Expr())
            words = factors.features(self.similarity.lhs, point, part * factors.span)
            offset = (member * factors.depth_registers + part) * self.lanes
            b.store(words, self.queries, offset + self.whole.lane, self.whole)

    def _multiply_keys(self, heads: Sequence[Expr], first: Expr, count: Expr) -> None:
        """Takes a group of keys at a time, and sums their products within each group of lanes."""
        b, lanes = self.b, self.lanes
        with b.loop(ceil_div(count, GROUP), "keys") as n:
            start, last = first + n * GROUP, self.keys - 1
            self._prefetch(self.attention.rhs, heads[0], start, GROUP)
            keys = [b.let(minimum(start + x, last), self.keys) for x in range(GROUP)]
            for member, head in enumerate(heads):
                totals = _fold_groups(b, self._by_lanes(head, member, keys), 1, GROUP)
                place = (n + member * GROUPS_PER_BLOCK) * lanes + self.whole.lane
                b.store(totals, self.products, place, self.whole)

    def _by_lanes(self, head: Expr, member: int, keys: Sequence[Expr]) -> Sequence[SSAValue]:
        """The product of a query with each key, whose lanes are yet to be summed."""
        factors, points = self.factors, [self._at(head, key) for key in keys]

        def add(part: Expr, totals: Sequence[SSAValue]) -> list[SSAValue]:
            query = self._load(self.queries, (member * factors.depth_registers + part) * self.lanes)
            rows = (factors.features(self.similarity.rhs, x, part * factors.span) for x in points)
            return [self.words.dot(query, *x) for x in zip(rows, totals, strict=True)]

        zeros = [self.b.constant(0, self.vector)] * len(keys)
        return self.b.fold(factors.depth_registers, zeros, add, unroll=True)

    def _products(self, member: Expr, n: Expr) -> SSAValue:
        groups = self.lanes // GROUP
        first = member * GROUPS_PER_BLOCK + n * groups
        parts = [self._load(self.products, (first + x) * self.lanes) for x in range(groups)]
        return _fold_groups(self.b, parts, GROUP, self.lanes)

    def _add_values(
        self,
        heads: Sequence[Expr],
        first: Expr,
        count: Expr,
        following: Expr,
        record_of: Callable[[int], Expr],
    ) -> None:
        b, lanes, features = self.b, self.lanes, self.features.evaluate({})
        # Each head has two registers of sums for each span, and a quarter is left for the factors.
        spans = max(self.f.target.vector_registers * 3 // 4 // (2 * len(heads)), 1)
        width = min(spans, VECTORS_IN_FLIGHT) * self.factors.span
        for start in range(0, features, width):
            places = range(start, min(start + width, features), lanes)

            def add(pair: Expr, values: Values, totals: Sequence[SSAValue]) -> list[SSAValue]:
                if start == 0:
                    self._prefetch(self.similarity.rhs, heads[0], following + 2 * pair, 2)
                added, running = [], iter(totals)
                for member, head in enumerate(heads):
                    offset = member * self.softmax.block_elements + pair
                    weight = b.load(b.words(self.weights), offset)
                    words = [x for at in places[::2] for x in values(head, Expr.of(at))]
                    del words[len(places) :]
                    added += [self.words.dot(weight, x, next(running)) for x in words]
                return added

            zeros = [b.constant(0, self.vector)] * (len(heads) * len(places))
            sums = self.factors.fold_values(first, count, zeros, add)
            for (member, at), added in zip(product(range(len(heads)), places), sums, strict=True):
                place = record_of(member) + 2 * lanes + at
                self._store(b.add(self._load(self.f.output, place), added), place)


def _fold_groups(b: LoopBuilder, rows: Sequence[SSAValue], unit: int, group: int) -> SSAValue:
    """Sums each row within each `group` of lanes, down to a `unit` of lanes, and joins those units.

    So there is a row for each unit in a group.
    """
    lanes = lanes_of(rows[0]) or 0
    evens = [
        row + start + first + lane
        for start in range(0, lanes, group)
        for row in (0, lanes)
        for first in range(0, group, 2 * unit)
        for lane in range(unit)
    ]
    odds = [lane + unit for lane in evens]
    while len(rows) > 1:
        pairs = zip(rows[::2], rows[1::2], strict=True)
        rows = [b.add(b.shuffle(*x, evens), b.shuffle(*x, odds)) for x in pairs]
    return rows[0]
