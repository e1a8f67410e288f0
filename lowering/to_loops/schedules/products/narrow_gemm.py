"""What the loops of gemm.py do differently for a `kernel.dot`."""

from collections.abc import Callable, Sequence

from xdsl.dialects import arith
from xdsl.dialects.builtin import f32
from xdsl.ir import SSAValue

from .....dialects.index import Expr
from .....dialects.kernel import DotOp
from .....dialects.tensor import TRAILER_WORDS
from ....kernel.axes import Point
from .gemm import Gemm, Multiply
from .right_factor import CompressedFactor, RightFactor


class NarrowGemm(Gemm):
    """For a `kernel.dot`, whose steps are 32-bit words.

    Bytes are summed as integers over one tap, which is a group that shares a scale, and then scaled
    into the float32 sums.
    """

    def factors(self) -> tuple[SSAValue, RightFactor]:
        dot, left = self.contract, self.f.buffers[self.contract.lhs.source]
        assert isinstance(dot, DotOp)
        right = (CompressedFactor if dot.dequantised else RightFactor)(self.f, dot, self.lanes)
        return left if dot.per_word == 1 else self.b.words(left), right

    def reader(self, point: Point, first: Expr) -> Callable[[Expr], SSAValue]:
        lhs = self.contract.lhs
        *index, _ = lhs.index(self.f.at(point | {self.contract.axes[-1]: Expr()}).point)
        words = self.depth + TRAILER_WORDS * lhs.source_type.dtype.is_quantised
        return self.reader_at((*index, first), (*lhs.source_type.shape[:-1], words))

    def add_tap(
        self, rows: Sequence[Point], totals: Sequence[SSAValue], run: Multiply
    ) -> Sequence[SSAValue]:
        assert isinstance(self.contract, DotOp)
        if not self.contract.has_groups:
            return run(totals)
        b, starts = self.b, [self.driver.zero] * len(rows)
        if self.contract.has_offsets:
            starts = [b.splat(self._of_group(row, 1), self.lanes) for row in rows]
        exact = run([x for x in starts for _ in range(self.vectors)])
        scales = [b.apply(arith.BitcastOp, self._of_group(row, 0), result=f32) for row in rows]
        floats = (b.apply(arith.SIToFPOp, x, result=f32) for x in exact)
        return [
            b.fma(part, scales[n // self.vectors], total)
            for n, (part, total) in enumerate(zip(floats, totals, strict=True))
        ]

    def _of_group(self, row: Point, word: int) -> SSAValue:
        """A group's scale or its offset, from the dot's body or else from the group's trailer."""
        if given := self.contract.yielded[2:]:
            return self.f.at(row)[given[word]]
        return self.reader(row, Expr())(self.depth + word)
