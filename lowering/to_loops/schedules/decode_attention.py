"""Attention for a single query, as when text is generated. Its cost is to read keys and values.

So each is read once, by vectors along its features. Heads that share them are taken together, and
the keys are dealt out in parts, which gives every thread as much to read, however few the heads.

    in parallel, for each group of heads and each part
        for each of the part's blocks of keys, unless the mask hides it
            scores = keys @ queries
            the part's sums += values @ exp(scores - the largest so far)
    for each head: join its parts, and store through the epilogue

A block is read at several places at once, for the reason in streams.py.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from xdsl.dialects import arith
from xdsl.dialects.builtin import VectorType, i1
from xdsl.ir import BlockArgument, SSAValue

from ....dialects import native
from ....dialects.index import Expr, Index, axis, ceil_div, maximum, minimum, size
from ....dialects.kernel import AttentionOp, KernelOp, MapOp
from ...kernel.axes import Axes, Point, ProductAxes, unflatten
from ..builder import INDEX, THREADS, Lanes, LoopBuilder
from .body import VECTORS_IN_FLIGHT, KernelFunction
from .combiners import Combiner, shift_for, weight_of
from .masked_keys import are_hidden, may_hide_keys
from .prefetch import prefetch_accesses
from .streams import MOST_STREAMS
from .tiles import piece_length

# With 64 features, each stream has a page of it.
KEYS_PER_BLOCK = 128
MOST_SHARING = 8
# Fewer tasks would leave threads idle. More would leave more parts to join.
ENOUGH_TASKS = 12
# The sums of the parts wait on the stack.
MOST_WAITING = 1 << 15
_FIRST_GROUP = "%first_group"


def may_decode(kernel: KernelOp) -> bool:
    """Whether this attention has a single query, always or when decoding with a cache.

    Keys that come as an input of the function are a cache too, such as an encoder's.
    """
    if not isinstance(attention := kernel.product, AttentionOp):
        return False
    roles, axes, similarity = ProductAxes.of(kernel), Axes(), attention.similarity
    _, queries, features = roles.extents
    is_cached = attention.cached or isinstance(similarity.rhs.source, BlockArgument)
    if queries != 1 and (not is_cached or queries.constant is not None):
        return False
    k, feature = axes[similarity.axes[0]], axis("feature", features)
    strides = [axes.offset(load).stride(k) for load in (similarity.lhs, similarity.rhs)]
    axes.update(unflatten(feature, roles.columns))
    return [*strides, axes.offset(attention.rhs).stride(feature)] == [1, 1, 1]


def schedule_decode_attention(f: KernelFunction, kernel: MapOp, attention: AttentionOp) -> None:
    b, whole = f.b, _DecodeAttention(f, kernel, attention)
    partial = b.as_parameter(b.scratch(attention.result.type, whole.scratch_elements, "parts"))
    helper = _helper(f, kernel, attention, partial)
    sizes = [b.index(size(name)) for name in b.sizes]
    with b.loop(ceil_div(whole.groups, whole.groups_at_once), "round") as n:
        first = n * whole.groups_at_once
        groups = piece_length(whole.groups, n, whole.groups_at_once)
        split = b.index(groups * whole.parts), b.index(1), b.index(size(THREADS))
        arguments = [*f.buffers.values(), partial, *sizes, b.index(first)]
        b.emit(native.ParallelOp(helper, split, arguments))
        with b.loop(groups * whole.sharing, "head") as head:
            whole.join_parts(partial, head, b.let(first * whole.sharing + head, whole.heads))


def _helper(f: KernelFunction, kernel: MapOp, attention: AttentionOp, partial: SSAValue) -> str:
    """Makes the function for the parallel tasks, and gives its name."""
    inputs = [("in", buffer.type) for buffer in f.buffers.values()]
    parameters = [("begin", INDEX), ("end", INDEX), *inputs, ("parts", partial.type)]
    b = LoopBuilder(parameters, [*f.b.sizes, _FIRST_GROUP])
    b.location = kernel.location
    *buffers, output = b.entry.args[2 : len(parameters)]
    inside = replace(f, b=b, buffers=dict(zip(f.buffers, buffers, strict=True)), output=output)
    _DecodeAttention(inside, kernel, attention).emit_tasks()
    f.helpers.append(b.function(f"attention_parts_{f.number}", [], private=True))
    return f.helpers[-1].sym_name.data


class _DecodeAttention:
    """A part's record holds its largest score and its total weight, by lanes, and then its sums."""

    def __init__(self, f: KernelFunction, kernel: MapOp, attention: AttentionOp) -> None:
        self.f, self.b, self.attention, self.similarity = f, f.b, attention, attention.similarity
        self.roles, self.keys = ProductAxes.of(kernel), attention.extents[0]
        self.heads, _, self.features = self.roles.extents
        self.lanes = f.target.lanes(attention.rhs.source_type.dtype)
        self.vector = VectorType(attention.result.type, [self.lanes])
        self.whole = f.b.lanes(0, self.lanes, self.lanes)

        self.sharing = next(filter(self._share_keys, range(MOST_SHARING, 1, -1)), 1)
        self.groups, self.blocks = self.heads // self.sharing, ceil_div(self.keys, KEYS_PER_BLOCK)
        fewest_groups = int(self.groups.evaluate(dict.fromkeys(self.groups.variables, 1)))
        most_parts = 2 * math.ceil(ENOUGH_TASKS / 2 / max(fewest_groups, 1))
        self.parts = maximum(minimum(self.blocks, most_parts), 1)
        self.record = (2 + ceil_div(self.features, self.lanes).evaluate({})) * self.lanes
        each = self.sharing * most_parts * self.record
        self.groups_at_once = min(
            max(MOST_WAITING // each, 1), self.groups.constant or MOST_WAITING
        )
        self.scratch_elements = self.groups_at_once * each

    def _share_keys(self, count: int) -> bool:
        """Whether so many neighbouring heads read the same keys. It only decides the order."""
        if self.heads % count != 0:
            return False
        axes, member = Axes(), axis("member", count)
        axes.update(self.roles.at(axis("group", self.heads // count) * count + member))
        return not axes.offset(self.similarity.rhs).depends_on(member)

    def emit_tasks(self) -> None:
        b, lanes, type = self.b, self.lanes, self.attention.result.type
        self.scores = b.scratch(type, self.sharing * KEYS_PER_BLOCK, "scores")
        self.products = b.scratch(type, self.sharing * KEYS_PER_BLOCK * lanes, "products")
        with b.tasks(self.groups_at_once, self.parts, cycles=1) as (group, part):
            first_head = b.let(size(_FIRST_GROUP) + group, self.groups) * self.sharing
            heads = [first_head + member for member in range(self.sharing)]

            def record_of(member: Index) -> Expr:
                return ((group * self.sharing + member) * self.parts + part) * self.record

            with b.loop(self.sharing, "head") as member:
                self._store(b.constant(-math.inf, self.vector), record_of(member))
                with b.loop(self.record // lanes - 1) as n:
                    self._store(b.constant(0, self.vector), record_of(member) + (n + 1) * lanes)
            with b.loop(ceil_div(self.blocks - part, self.parts), "block") as n:
                first = b.let((n * self.parts + part) * KEYS_PER_BLOCK, self.keys)
                count = b.let(minimum(self.keys - first, KEYS_PER_BLOCK), KEYS_PER_BLOCK + 1)
                with self._unless_hidden(first_head, first, count):
                    self._multiply_keys(heads, first, count)
                    with b.loop(self.sharing, "head") as member:
                        self._weigh(first_head + member, member, first, count, record_of(member))
                    self._add_values(heads, first, count, record_of)

    def _unless_hidden(self, head: Expr, first: Expr, count: Expr) -> AbstractContextManager[None]:
        """From all heads of the group."""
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
        """Like `fold`, over the keys of a block."""
        b, length = self.b, KEYS_PER_BLOCK // MOST_STREAMS

        def one_round(n: Expr, carried: Sequence[SSAValue]) -> Sequence[SSAValue]:
            def take(stream: Expr, carried: Sequence[SSAValue]) -> Sequence[SSAValue]:
                return step(b.let(stream * length + n, KEYS_PER_BLOCK), carried)

            return b.fold(ceil_div(count - n, length), carried, take, "stream")

        return b.fold(minimum(count, length), initial, one_round, "key")

    def _multiply_keys(self, heads: Sequence[Expr], first: Expr, count: Expr) -> None:
        """Each product is left as a vector, whose lanes are still to be summed."""
        b, similarity, lanes = self.b, self.similarity, self.lanes
        depth, (k,) = similarity.extents[0], similarity.axes

        def multiply(n: Expr, _: Sequence[SSAValue]) -> list[SSAValue]:
            points = [self._at(head, b.let(first + n, self.keys)) for head in heads]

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
            return []

        self._in_streams(count, [], multiply)

    def _weigh(self, head: Expr, member: Expr, first: Expr, count: Expr, record: Expr) -> None:
        """Turns the products into weights, and corrects the record for a new largest score."""
        b, lanes, vectors = self.b, self.lanes, ceil_div(count, self.lanes)
        start = member * KEYS_PER_BLOCK

        def score(n: Expr, largest: Sequence[SSAValue]) -> list[SSAValue]:
            keys, place = b.lanes(first + n * lanes, lanes, count - n * lanes), start + n * lanes
            products = [self._load(self.products, (place + key) * lanes) for key in range(lanes)]
            self._prefetch_value(head, first + n * lanes + member)
            body = self.f.at(self._at(head, keys.position), keys)
            body.given(self.similarity.result, b.totals(products))
            scores = b.splat(body[self.attention.yielded[0]], lanes)
            scores = scores if keys.mask is None else b.select(keys.mask, scores, -math.inf)
            b.store(scores, self.scores, place + self.whole.lane, self.whole)
            return [b.at_least(largest[0], scores)]  # a NaN is passed over here, and met by exp

        previous = self._load(self.f.output, record)
        (by_lane,) = b.fold(vectors, [previous], score, "keys")
        highest = Combiner.of("max", self.vector.element_type).join_lanes(b, by_lane)
        self._store(largest := b.splat(highest, lanes), record)
        shift = shift_for(b, largest)
        correction = weight_of(b, b.sub(previous, shift))
        with b.loop(self.record // lanes - 1) as n:
            place = record + (n + 1) * lanes
            self._store(b.mul(self._load(self.f.output, place), correction), place)

        def weigh(n: Expr, total: Sequence[SSAValue]) -> list[SSAValue]:
            weights = weight_of(b, b.sub(self._load(self.scores, start + n * lanes), shift))
            b.store(weights, self.scores, start + n * lanes + self.whole.lane, self.whole)
            return [b.add(total[0], weights)]

        so_far = self._load(self.f.output, record + lanes)
        self._store(b.fold(vectors, [so_far], weigh, "keys")[0], record + lanes)

    def _add_values(
        self, heads: Sequence[Expr], first: Expr, count: Expr, record_of: Callable[[int], Expr]
    ) -> None:
        b, registers = self.b, self.f.target.vector_registers
        group = VECTORS_IN_FLIGHT if (len(heads) + 1) * VECTORS_IN_FLIGHT < registers else 2
        for v in b.vectors(self.features, self.lanes, group):

            def add(n: Expr, totals: Sequence[SSAValue]) -> list[SSAValue]:
                key = b.let(first + n, self.keys)
                bodies = (self.f.at(self._at(head, key, v.position), v) for head in heads)
                weights = (b.load(self.scores, n + m * KEYS_PER_BLOCK) for m in range(len(heads)))
                return [
                    b.fma(weight, body[self.attention.rhs.result], total)
                    for weight, body, total in zip(weights, bodies, totals, strict=True)
                ]

            zero = b.constant(0, VectorType(self.vector.element_type, [v.width]))
            for member, added in enumerate(self._in_streams(count, [zero] * len(heads), add)):
                place = record_of(member) + 2 * self.lanes + v.position
                b.store(b.add(b.load(self.f.output, place, v), added), self.f.output, place, v)

    def join_parts(self, partial: SSAValue, number: Expr, head: Expr) -> None:
        b, lanes = self.b, self.lanes

        def record_of(part: Expr) -> Expr:
            return (number * self.parts + part) * self.record

        def highest(part: Expr, largest: Sequence[SSAValue]) -> list[SSAValue]:
            return [b.at_least(largest[0], self._load(partial, record_of(part)))]

        def weigh(part: Expr, total: Sequence[SSAValue]) -> list[SSAValue]:
            """The part's weight takes the place of its largest score."""
            weight = weight_of(b, b.sub(self._load(partial, record_of(part)), shift))
            b.store(weight, partial, record_of(part) + self.whole.lane, self.whole)
            return [b.fma(weight, self._load(partial, record_of(part) + lanes), total[0])]

        shift = shift_for(b, b.fold(self.parts, [b.constant(-math.inf, self.vector)], highest)[0])
        (by_lane,) = b.fold(self.parts, [b.constant(0, self.vector)], weigh, "part")
        total = Combiner.of("sum", self.vector.element_type).join_lanes(b, by_lane)
        scale = b.div(1, total)
        if self.attention.safe:
            scale = b.select(b.compare("oeq", total, 0), 0, scale)
        for v in b.vectors(self.features, lanes):

            def add(part: Expr, so_far: Sequence[SSAValue]) -> list[SSAValue]:
                sums = b.load(partial, record_of(part) + 2 * lanes + v.position, v)
                return [b.fma(b.load(partial, record_of(part)), sums, so_far[0])]

            (sums,) = b.fold(self.parts, [b.constant(0, self.vector)], add, "part")
            body = self.f.at(self.roles.at(head, 0, v.position), v)
            body.given(self.attention.result, b.mul(sums, scale)).store_result()

    def _prefetch_value(self, head: Expr, key: Expr) -> None:
        """That keeps the memory busy during the softmax."""
        point = self._at(head, self.b.let(minimum(key, self.keys - 1), self.keys))
        prefetch_accesses(self.f.at(point), [self.attention.rhs], self.features.evaluate({}))

    def _at(self, head: Expr, key: Expr, feature: Index = 0) -> Point:
        return self.roles.at(head, 0, feature) | {self.attention.axes[0]: key}

    def _load(self, buffer: SSAValue, offset: Expr) -> SSAValue:
        return self.b.load(buffer, offset + self.whole.lane, self.whole)

    def _store(self, value: SSAValue, offset: Expr) -> None:
        self.b.store(value, self.f.output, offset + self.whole.lane, self.whole)
