"""The online softmax, which takes its scores one block at a time.

It keeps the largest score so far, and the total of `exp(score - largest)`. When a block brings a
larger score, all that was summed before is scaled down by a correction.
"""

import math
from collections.abc import Callable, Sequence

from xdsl.dialects import math as ops
from xdsl.dialects.builtin import VectorType, f32
from xdsl.ir import Attribute, SSAValue

from .....dialects.index import Expr, Index, ceil_div
from ...builder import LoopBuilder
from ...math.activations import exp_of_nonpositive
from ..combiners import Combiner


class OnlineSoftmax:
    """Emits an online softmax for each lane, or with `across_lanes`, one over all lanes."""

    def __init__(
        self, b: LoopBuilder, type: Attribute, width: int, vectors: int, across_lanes: bool
    ) -> None:
        """`vectors` is the most vectors of scores in one block."""
        self.b, self.type, self.width, self.across_lanes = b, type, width, across_lanes
        self.vector = VectorType(type, [width])
        self.block_elements = (vectors + 1) * width
        """The number of scratch elements that a block needs."""

    def start(self) -> list[SSAValue]:
        """The state before the first block: the largest score, and the total weight by lanes."""
        return [self.b.constant(x, self.vector) for x in (-math.inf, 0)]

    def add_block(
        self,
        state: Sequence[SSAValue],
        count: Expr,
        score: Callable[[Expr], SSAValue],
        weights: SSAValue,
        start: Index = 0,
    ) -> tuple[list[SSAValue], SSAValue]:
        """Takes `count` vectors `score(n)`, and stores their weights in `weights`, from `start`.

        Returns the new state, and the correction for sums over the earlier blocks' weights.
        """
        b, (previous, total) = self.b, state
        lanes = b.lanes(0, self.width, self.width)

        def keep(n: Expr, scores: SSAValue) -> None:
            b.store(scores, weights, start + n * self.width + lanes.lane, lanes)

        def step(n: Expr, largest: Sequence[SSAValue]) -> list[SSAValue]:
            keep(n, scores := b.splat(score(n), self.width))
            return [b.at_least(largest[0], scores)]  # a NaN is passed over here, and met by exp

        largest = b.splat(self._joined("max", b.fold(count, [previous], step)[0]), self.width)
        # While every key is masked, nothing is subtracted: -inf - -inf is NaN.
        shift = b.select(b.compare("oeq", largest, -math.inf), 0, largest)
        correction = self._exp(b.sub(previous, shift))
        if count % 2 != 0:
            keep(count, b.constant(-math.inf, self.vector))
        added = self._exponentiate(ceil_div(count, 2), shift, weights, start)
        return [largest, b.fma(total, correction, added)], correction

    def scale(self, total: SSAValue, is_safe: bool) -> SSAValue:
        """The factor that normalises the weights. If all are 0, a safe softmax gives zeros."""
        b, total = self.b, self._joined("sum", total)
        scale = b.div(1, total)
        return b.select(b.compare("oeq", total, 0), 0, scale) if is_safe else scale

    def _exponentiate(
        self, pairs: Expr, shift: SSAValue, weights: SSAValue, start: Index
    ) -> SSAValue:
        """Turns the scores into weights in place, and returns their total.

        It takes two vectors at once, since each step of exp waits for the one before.
        """
        b, both = self.b, range(2 * self.width)
        pair, shifts = b.lanes(0, len(both), len(both)), b.shuffle(shift, shift, both)

        def step(n: Expr, total: Sequence[SSAValue]) -> list[SSAValue]:
            offset = start + n * pair.width + pair.lane
            b.store(
                x := self._exp(b.sub(b.load(weights, offset, pair), shifts)), weights, offset, pair
            )
            return [b.add(total[0], x)]

        (totals,) = b.fold(pairs, [b.constant(0, shifts.type)], step, "pair")
        halves = both[: self.width], both[self.width :]
        return b.add(*(b.shuffle(totals, totals, half) for half in halves))

    def _exp(self, x: SSAValue) -> SSAValue:
        return exp_of_nonpositive(self.b, x) if self.type == f32 else self.b.apply(ops.ExpOp, x)

    def _joined(self, combiner: str, x: SSAValue) -> SSAValue:
        return Combiner.of(combiner, self.type).join_lanes(self.b, x) if self.across_lanes else x
