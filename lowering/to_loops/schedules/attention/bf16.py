"""The steps of an attention that multiplies bfloat16: its factors as words, and its softmax.

A dot product takes two neighbours along the summed axis in each 32-bit word. For the scores those
are two features, which lie side by side. For the sums they are two keys, which must be interleaved.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from xdsl.dialects import arith, vector
from xdsl.dialects.builtin import StringAttr, bf16, f32, i32
from xdsl.ir import Attribute, SSAValue

from .....dialects import native
from .....dialects.index import Expr, Index, ceil_div
from .....dialects.kernel import LoadOp
from ....kernel.axes import Point
from ....target.microkernels import MICROKERNELS
from ...builder import Lanes, LoopBuilder
from ...emitter import element_type, lanes_of, with_lanes
from ...math.activations import rough_exp_of_nonpositive
from .blockwise_loops import BlockwiseLoops
from .decode_loops import DecodeLoops
from .softmax import OnlineSoftmax

TWO_ONES = 0x3F803F80

Values: TypeAlias = Callable[[Expr, Expr], list[SSAValue]]
"""Gives two registers of a pair of keys' values, for a head and from a feature on."""


class Words:
    """Emits vectors of words for a microkernel of bfloat16, with `lanes` in one register."""

    def __init__(self, b: LoopBuilder, microkernel: str, lanes: int) -> None:
        self.b, self.microkernel, self.lanes = b, microkernel, lanes

    def of_neighbours(self, read: Callable[[Lanes], SSAValue], first: Expr, end: Expr) -> SSAValue:
        """A register of the numbers from `first` on, with zeros from `end` on."""
        return self.cast(self._rounded(read, first, end), i32)

    def of_two_rows(
        self, reads: Sequence[Callable[[Lanes], SSAValue]], first: Expr, end: Expr
    ) -> list[SSAValue]:
        """Two registers, in which each word has the number of both rows at one place."""
        (upper, lower), n = (self._rounded(read, first, end) for read in reads), self.lanes
        halves = (interleaved(range(start, start + n), 2 * n) for start in (0, n))
        return [self.cast(self.b.shuffle(upper, lower, half), i32) for half in halves]

    def dot(self, lhs: SSAValue, rhs: SSAValue, sums: SSAValue) -> SSAValue:
        return self.b.apply(native.DotOp, lhs, rhs, sums, microkernel=StringAttr(self.microkernel))

    def registers(self, x: SSAValue) -> list[SSAValue]:
        starts = range(0, lanes_of(x) or 0, self.lanes)
        return [self.b.shuffle(x, x, range(start, start + self.lanes)) for start in starts]

    def joined(self, registers: Sequence[SSAValue]) -> SSAValue:
        """One vector of them all. LLVM takes a shuffle apart unless it joins equal halves."""
        b, parts, width = self.b, list(registers), self.lanes
        while len(parts) > 1:
            pairs, width = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False), 2 * width
            parts = [b.shuffle(*pair, range(width)) for pair in pairs]
        needed = len(registers) * self.lanes
        return parts[0] if width == needed else b.shuffle(parts[0], parts[0], range(needed))

    def cast(self, x: SSAValue, element: Attribute) -> SSAValue:
        """The bits of a vector, as one of bfloat16 or of 32-bit numbers."""
        halves = (lanes_of(x) or 0) * (1 if element_type(x) == bf16 else 2)
        type = with_lanes(element, halves if element == bf16 else halves // 2)
        return self.b.emit(vector.BitcastOp(x, type)).result

    def _rounded(self, read: Callable[[Lanes], SSAValue], first: Expr, end: Expr) -> SSAValue:
        b, v = self.b, self.b.lanes(first, 2 * self.lanes, end - first)
        x = read(v)
        if not lanes_of(x):  # a masked load gives zeros, but a broadcast does not
            x = b.splat(x, v.width) if v.mask is None else b.select(v.mask, x, 0)
        is_widened = isinstance(x.owner, arith.ExtFOp) and element_type(x.owner.input) == bf16
        if is_widened or not MICROKERNELS[self.microkernel].features:
            return b.as_stored(x, bf16)
        return b.create(native.RoundOp, [x], with_lanes(bf16, v.width))


def interleaved(places: range, distance: int) -> list[int]:
    return [x for place in places for x in (place, place + distance)]


class Factors:
    """Reads the queries, keys and values of an attention as words."""

    def __init__(self, loops: BlockwiseLoops | DecodeLoops, microkernel: str) -> None:
        self.loops, self.words = loops, Words(loops.b, microkernel, loops.lanes)
        self.depth = loops.similarity.extents[0]
        self.span = 2 * loops.lanes
        """The numbers in one register."""
        self.depth_registers = ceil_div(self.depth, self.span).evaluate({})

    def features(self, load: LoadOp, point: Point, first: Expr) -> SSAValue:
        """A register of a query's or a key's features, from `first` on."""
        f, (k,) = self.loops.f, self.loops.similarity.axes

        def read(v: Lanes) -> SSAValue:
            return f.at(point | {k: v.position}, v)[load.result]

        return self.words.of_neighbours(read, first, self.depth)

    def values(self, batch: Expr, keys: Sequence[Expr], first: Expr) -> list[SSAValue]:
        """Two registers of the values of two keys, from the feature `first` on."""
        loops, attention = self.loops, self.loops.attention

        def read(key: Expr, v: Lanes) -> SSAValue:
            point = loops.roles.at(batch, column=v.position) | {attention.axes[0]: key}
            return loops.f.at(point, v)[attention.rhs.result]

        return self.words.of_two_rows([partial(read, key) for key in keys], first, loops.features)

    def fold_values(
        self,
        first: Expr,
        count: Expr,
        initial: Sequence[SSAValue],
        step: Callable[[Expr, Values, Sequence[SSAValue]], Sequence[SSAValue]],
    ) -> Sequence[SSAValue]:
        """A loop over the pairs of `count` keys from `first`. `step` gets a reader of their values.

        An odd key is paired with zeros, since an infinite value would be NaN at a weight of 0.
        """
        b, keys = self.loops.b, self.loops.keys

        def pair(n: Expr, carried: Sequence[SSAValue]) -> Sequence[SSAValue]:
            key = b.let(first + 2 * n, keys - 1)
            return step(n, lambda batch, at: self.values(batch, [key, key + 1], at), carried)

        def odd(_: Expr, carried: Sequence[SSAValue]) -> Sequence[SSAValue]:
            key = b.let(first + count - 1, keys)

            def values(batch: Expr, at: Expr) -> list[SSAValue]:
                return [b.apply(arith.AndIOp, x, 0xFFFF) for x in self.values(batch, [key] * 2, at)]

            return step(count // 2, values, carried)

        return b.fold(count % 2, b.fold(count // 2, initial, pair, "pair"), odd, "odd")


class Bf16Softmax(OnlineSoftmax):
    """An online softmax that stores its weights as words, each for two neighbouring keys.

    They are truncated, which takes one shuffle. The total is that of the truncated weights, so
    what they lose on average cancels.
    """

    def __init__(self, words: Words, width: int, vectors: int, across_lanes: bool) -> None:
        super().__init__(words.b, f32, width, vectors, across_lanes)
        self.words = words

    def _exponentiate(
        self, pairs: Expr, shift: SSAValue, weights: SSAValue, start: Index
    ) -> SSAValue:
        b, words, width = self.b, self.words, self.width
        pair, one = (b.lanes(0, n, n) for n in (2 * width, width))
        shifts, ones = b.shuffle(shift, shift, range(pair.width)), b.constant(TWO_ONES, i32)
        order = range(pair.width) if self.across_lanes else interleaved(range(width), width)

        def step(n: Expr, totals: Sequence[SSAValue]) -> list[SSAValue]:
            scores = b.load(weights, start + n * pair.width + pair.lane, pair)
            halves = words.cast(rough_exp_of_nonpositive(b, b.sub(scores, shifts)), bf16)
            upper = words.cast(b.shuffle(halves, halves, [2 * lane + 1 for lane in order]), i32)
            b.store(upper, b.words(weights), start + n * width + one.lane, one)
            parts = zip(words.registers(upper), totals, strict=True)
            return [words.dot(ones, part, total) for part, total in parts]

        zeros = [b.constant(0, with_lanes(f32, words.lanes))] * (width // words.lanes)
        return words.joined(b.fold(pairs, zeros, step, "pair"))
