"""Attention for a single query, as when text is generated. Its cost is to read keys and values.

So each is read once, by vectors along its features. Heads that share them are taken together, and
the keys are dealt out in parts, which gives every thread as much to read, however few the heads.

    in parallel, for each group of heads and each part
        for each of the part's blocks of keys, unless the mask hides it
            scores = keys @ queries
            the part's sums += values @ exp(scores - the largest so far)
    for each head: join its parts, and store through the epilogue

Memory is kept busy by prefetching: a block's values while its keys are multiplied, and the next
block's keys while the values are added.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from xdsl.dialects import arith
from xdsl.dialects.builtin import VectorType, i1
from xdsl.ir import SSAValue

from .....dialects.index import Expr, Index, ceil_div, maximum, minimum
from .....dialects.kernel import LoadOp, TensorOp
from ....kernel.axes import Point, ProductAxes
from ....target.cpu import Target
from ...builder import Lanes
from ...tasks import Tasks
from ..body import VECTORS_IN_FLIGHT
from ..function import KernelFunction
from ..prefetch import MOST_STREAMS, prefetch_accesses
from ..tiles import block_length
from .blockwise_loops import attention_of
from .masked_keys import are_hidden, may_hide_keys
from .softmax import OnlineSoftmax

# With 64 features, each stream reads one page of a block.
KEYS_PER_BLOCK = 128
# The sums of the parts wait on the stack.
MOST_WAITING = 1 << 17


@dataclass(frozen=True)
class Split:
    """How the heads and the keys are dealt out, and the floats in the record of one part.

    A record holds the part's largest score and its total weight, by lanes, and then its sums.
    """

    sharing: int
    groups: Expr
    groups_at_once: int
    parts: Expr
    most_parts: int
    record: int

    @staticmethod
    def of(kernel: TensorOp, target: Target, sharing: int, most_parts: int) -> "Split":
        attention, (heads, _, features) = attention_of(kernel), ProductAxes.of(kernel).extents
        lanes, groups = target.lanes(attention.rhs.source_type.dtype), heads // sharing
        record = (2 + ceil_div(features, lanes).evaluate({})) * lanes
        fitting = MOST_WAITING // (sharing * most_parts * record)
        at_once = max(min(fitting, groups.constant or fitting), 1)
        parts = maximum(minimum(ceil_div(attention.extents[0], KEYS_PER_BLOCK), most_parts), 1)
        return Split(sharing, groups, at_once, parts, most_parts, record)


class DecodeLoops:
    def __init__(self, f: KernelFunction, split: Split, microkernel: str) -> None:
        self.microkernel = microkernel
        self.f, self.b, self.split, self.attention = f, f.b, split, attention_of(f.tensor)
        self.similarity, self.type = self.attention.similarity, self.attention.result.type
        self.roles, self.keys = ProductAxes.of(f.kernel), self.attention.extents[0]
        self.heads, _, self.features = self.roles.extents
        self.sharing, self.parts, self.record = split.sharing, split.parts, split.record
        self.lanes = f.target.lanes(self.attention.rhs.source_type.dtype)
        self.vector = VectorType(self.type, [self.lanes])
        self.whole = f.b.lanes(0, self.lanes, self.lanes)

    def emit(self) -> None:
        b, f, split, at_once = self.b, self.f, self.split, self.split.groups_at_once
        elements = at_once * self.sharing * split.most_parts * self.record
        records = b.as_parameter(b.scratch(self.type, elements, "parts"))
        callee = f.module.outline(
            f.tensor,
            f"{f.name}.parts",
            Tasks((Expr.of(at_once), self.parts), 1),
            lambda inner, first: type(self)(inner, split, self.microkernel).emit_parts(first),
            indices=(split.groups,),
            output=records.type,
        )
        with b.loop(ceil_div(split.groups, at_once), "round") as n:
            first, groups = n * at_once, block_length(split.groups, n, at_once)
            these = replace(callee, tasks=Tasks((groups, self.parts), 1))
            these.call(b, [*f.buffers.values(), records], grain=1, indices=[first])
            with b.loop(groups * self.sharing, "head") as head:
                self._join_parts(records, head, b.let(first * self.sharing + head, self.heads))

    def emit_parts(self, first_group: Expr) -> None:
        b, lanes = self.b, self.lanes
        self._prepare()
        self.weights = b.scratch(self.type, self.sharing * self.softmax.block_elements, "weights")
        with self.f.each_task() as (group, part):
            first_head = b.let(first_group + group, self.split.groups) * self.sharing
            heads = [first_head + member for member in range(self.sharing)]

            def record_of(member: Index) -> Expr:
                return ((group * self.sharing + member) * self.parts + part) * self.record

            self._load_queries(first_head)
            with b.loop(self.sharing, "head") as member:
                lowest, zero = self.softmax.start()
                self._store(lowest, record_of(member))
                with b.loop(self.record // lanes - 1) as n:
                    self._store(zero, record_of(member) + (n + 1) * lanes)
            blocks = ceil_div(self.keys, KEYS_PER_BLOCK)
            with b.loop(ceil_div(blocks - part, self.parts), "block") as n:
                first = b.let((n * self.parts + part) * KEYS_PER_BLOCK, self.keys)
                count = b.let(minimum(self.keys - first, KEYS_PER_BLOCK), KEYS_PER_BLOCK + 1)
                with self._unless_hidden(first_head, first, count):
                    self._multiply_keys(heads, first, count)
                    with b.loop(self.sharing, "head") as member:
                        self._weigh(first_head + member, member, first, count, record_of(member))
                    self._add_values(heads, first, count, self._following(first, part), record_of)

    def _following(self, first: Expr, part: Expr) -> Expr:
        """The first key of the block that this thread is likely to take next."""
        b, later = self.b, self.b.index(first + self.parts * KEYS_PER_BLOCK)
        is_last = b.compare("sge", later, b.index(self.keys))
        following = b.select(is_last, b.index((part + 1) * KEYS_PER_BLOCK), later)
        return b.bind(following, self.keys + KEYS_PER_BLOCK + 1)

    def _prepare(self) -> None:
        b, lanes, type = self.b, self.lanes, self.type
        self.softmax = OnlineSoftmax(b, type, lanes, KEYS_PER_BLOCK // lanes, across_lanes=True)
        self.products = b.scratch(type, self.sharing * KEYS_PER_BLOCK * lanes, "products")

    def _load_queries(self, first_head: Expr) -> None:
        """Prepares the queries of a group. These loops read them where they are."""

    def _unless_hidden(self, head: Expr, first: Expr, count: Expr) -> AbstractContextManager[None]:
        """Skips a block of keys that the mask hides from all heads of the group."""
        if not (self.attention.cached and may_hide_keys(self.attention)):
            return nullcontext()
        b, lanes = self.b, self.lanes

        def look(step: Expr, so_far: Sequence[SSAValue]) -> list[SSAValue]:
            n, member = divmod(step, self.sharing)
            keys = b.lanes(first + n * lanes, lanes, count - n * lanes)
            hidden = are_hidden(
                self.f, self.attention, self._at(head + member, keys.position), keys
            )
            return [b.apply(arith.AndIOp, so_far[0], hidden)]

        (hidden,) = b.fold(ceil_div(count, lanes) * self.sharing, [b.constant(1, i1)], look, "keys")
        return b.when(b.compare("eq", hidden, 0))

    def _in_streams(
        self,
        count: Expr,
        initial: Sequence[SSAValue],
        step: Callable[[Expr, Sequence[SSAValue]], Sequence[SSAValue]],
    ) -> Sequence[SSAValue]:
        """Like `fold`, over the keys of a block, interleaved so that memory is read in streams."""
        b, length = self.b, KEYS_PER_BLOCK // MOST_STREAMS

        def one_round(n: Expr, carried: Sequence[SSAValue]) -> Sequence[SSAValue]:
            def take(stream: Expr, carried: Sequence[SSAValue]) -> Sequence[SSAValue]:
                return step(b.let(stream * length + n, KEYS_PER_BLOCK), carried)

            return b.fold(ceil_div(count - n, length), carried, take, "stream")

        return b.fold(minimum(count, length), initial, one_round, "key")

    def _multiply_keys(self, heads: Sequence[Expr], first: Expr, count: Expr) -> None:
        """Multiplies a block of keys by the queries. Each product's lanes are yet to be summed."""
        b, similarity, lanes = self.b, self.similarity, self.lanes
        depth, (k,) = similarity.extents[0], similarity.axes

        with b.loop(count, "key") as n:
            points = [self._at(head, b.let(first + n, self.keys)) for head in heads]
            self._prefetch(self.attention.rhs, heads[0], first + n, 1)

            def add(v: Lanes, totals: Sequence[SSAValue]) -> list[SSAValue]:
                bodies = (self.f.at(point | {k: v.position}, v) for point in points)
                return [
                    b.fma(body[similarity.lhs.result], body[similarity.rhs.result], total)
                    for body, total in zip(bodies, totals, strict=True)
                ]

            totals = b.fold(
                depth // lanes,
                [b.constant(0, self.vector)] * len(heads),
                lambda v, totals: add(b.lanes(v * lanes, lanes, lanes), totals),
                unroll=True,
            )
            if (rest := depth % lanes) != 0:
                totals = add(b.lanes(depth - rest, lanes, rest), totals)
            for member, total in enumerate(totals):
                place = (n + member * KEYS_PER_BLOCK) * lanes + self.whole.lane
                b.store(total, self.products, place, self.whole)

    def _products(self, member: Expr, n: Expr) -> SSAValue:
        """The products of a head's query with the keys of the block's vector `n`."""
        place, lanes = member * KEYS_PER_BLOCK + n * self.lanes, self.lanes
        return self.b.totals([self._load(self.products, (place + x) * lanes) for x in range(lanes)])

    def _weigh(self, head: Expr, member: Expr, first: Expr, count: Expr, record: Expr) -> None:
        """Turns the products into weights, and corrects the record for a new largest score."""
        b, lanes, records = self.b, self.lanes, self.f.output

        def score(n: Expr) -> SSAValue:
            keys = b.lanes(first + n * lanes, lanes, count - n * lanes)
            body = self.f.at(self._at(head, keys.position), keys)
            body.given(self.similarity.result, self._products(member, n))
            scores = body[self.attention.yielded[0]]
            return scores if keys.mask is None else b.select(keys.mask, scores, -math.inf)

        before = [self._load(records, record + n * lanes) for n in range(2)]
        start = member * self.softmax.block_elements
        state, correction = self.softmax.add_block(
            before, ceil_div(count, lanes), score, self.weights, start
        )
        for n, value in enumerate(state):
            self._store(value, record + n * lanes)
        with b.loop(self.record // lanes - 2) as n:
            place = record + (n + 2) * lanes
            self._store(b.mul(self._load(records, place), correction), place)

    def _add_values(
        self,
        heads: Sequence[Expr],
        first: Expr,
        count: Expr,
        following: Expr,
        record_of: Callable[[int], Expr],
    ) -> None:
        b, registers = self.b, self.f.target.vector_registers
        group = VECTORS_IN_FLIGHT if (len(heads) + 1) * VECTORS_IN_FLIGHT < registers else 2
        for v in b.vectors(self.features, self.lanes, group):

            def add(n: Expr, totals: Sequence[SSAValue]) -> list[SSAValue]:
                key = b.let(first + n, self.keys)
                self._prefetch(self.similarity.rhs, heads[0], following + n, 1)
                bodies = (self.f.at(self._at(head, key, v.position), v) for head in heads)
                starts = (m * self.softmax.block_elements for m in range(len(heads)))
                weights = (b.load(self.weights, start + n) for start in starts)
                return [
                    b.fma(weight, body[self.attention.rhs.result], total)
                    for weight, body, total in zip(weights, bodies, totals, strict=True)
                ]

            zero = b.constant(0, VectorType(self.vector.element_type, [v.width]))
            for member, added in enumerate(self._in_streams(count, [zero] * len(heads), add)):
                place = record_of(member) + 2 * self.lanes + v.position
                b.store(b.add(b.load(self.f.output, place, v), added), self.f.output, place, v)

    def _join_parts(self, records: SSAValue, number: Expr, head: Expr) -> None:
        """Joins one head's parts, by a softmax over their largest scores, and stores the result."""
        b, lanes = self.b, self.lanes
        softmax = OnlineSoftmax(b, self.type, lanes, self.split.most_parts, across_lanes=True)
        weights = b.scratch(self.type, softmax.block_elements, "weights")

        def record_of(part: Expr) -> Expr:
            return (number * self.parts + part) * self.record

        def weighted_sum(place: Expr, v: Lanes) -> SSAValue:
            def add(part: Expr, so_far: Sequence[SSAValue]) -> list[SSAValue]:
                sums = b.load(records, record_of(part) + place, v)
                return [b.fma(b.load(weights, part * lanes), sums, so_far[0])]

            return b.fold(self.parts, [b.constant(0, self.vector)], add, "part")[0]

        def largest(part: Expr) -> SSAValue:
            return self._load(records, record_of(part))

        softmax.add_block(softmax.start(), self.parts, largest, weights)
        total = weighted_sum(self.whole.lane + lanes, self.whole)
        scale = softmax.scale(total, self.attention.safe is not None)
        for v in b.vectors(self.features, lanes):
            average = b.mul(weighted_sum(v.position + 2 * lanes, v), scale)
            body = self.f.at(self.roles.at(head, 0, v.position), v)
            body.given(self.attention.result, average).store_result()

    def _prefetch(self, load: LoadOp, head: Expr, first: Expr, count: int) -> None:
        """Prefetches the keys or the values of `count` positions, or of the last ones."""
        length = self.features if load is self.attention.rhs else self.similarity.extents[0]
        first = self.b.let(maximum(minimum(first, self.keys - count), 0), self.keys)
        for n in range(count):
            point = self._at(head, first + n) | {self.similarity.axes[0]: Expr()}
            prefetch_accesses(self.f.at(point), [load], length.evaluate({}))

    def _at(self, head: Expr, key: Expr, feature: Index = 0) -> Point:
        return self.roles.at(head, 0, feature) | {self.attention.axes[0]: key}

    def _load(self, buffer: SSAValue, offset: Expr) -> SSAValue:
        return self.b.load(buffer, offset + self.whole.lane, self.whole)

    def _store(self, value: SSAValue, offset: Expr) -> None:
        self.b.store(value, self.f.output, offset + self.whole.lane, self.whole)
