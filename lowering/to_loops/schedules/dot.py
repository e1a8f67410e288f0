"""The schedule for narrow products: that of contraction.py, with a 32-bit word for each step.

Bytes are summed as integers over one tap, which is a group that shares a scale, and then scaled
into the float32 sums.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from xdsl.dialects import arith
from xdsl.dialects.builtin import StringAttr, VectorType, f32, i32
from xdsl.ir import SSAValue

from ....dialects import native
from ....dialects.index import Expr
from ....dialects.kernel import DotOp, LoadOp
from ....dialects.tensor import DType, TensorType
from ...kernel.axes import Point
from ...target.cpu import Target
from ..builder import buffer_type
from .body import KernelFunction
from .contraction import Contraction, Run

# Without an instruction for it, a dot product of bytes needs so many for what is on its way.
SPARE_REGISTERS = 3


def schedule_dot(f: KernelFunction, dot: DotOp) -> None:
    _Dot(replace(f, target=tiled_as(f.target, dot)), dot).emit()


def tiled_as(target: Target, dot: DotOp) -> Target:
    """The target, with the registers that are left for a tile."""
    if dot.scale is None or target.has_vnni or "dotprod" in target.features:
        return target
    return replace(target, vector_registers=target.vector_registers - SPARE_REGISTERS)


class _Dot(Contraction):
    def __init__(self, f: KernelFunction, dot: DotOp) -> None:
        self.dot, (*taps, run) = dot, dot.extents
        words = TensorType.of(DType.i32, dot.rhs.source_type.shape[:-1])
        super().__init__(f, dot, (*taps, run // dot.per_word), words)

    def buffer_of(self, factor: LoadOp) -> SSAValue:
        buffer = super().buffer_of(factor)
        return self.b.emit(
            native.WordsOp(operands=[buffer], result_types=[buffer_type(i32)])
        ).result

    def reader(self, point: Point, first: Expr) -> Callable[[Expr], SSAValue]:
        lhs = self.dot.lhs
        *index, _ = lhs.index(self.f.at(point | {self.dot.axes[-1]: Expr()}).point)
        words = *lhs.source_type.shape[:-1], self.depth
        return self.reader_at((*index, first), words)

    def add_tap(
        self, rows: Sequence[Point], totals: Sequence[SSAValue], run: Run
    ) -> Sequence[SSAValue]:
        b, scale, offset = self.b, self.dot.scale, self.dot.offset
        if scale is None:
            return run(totals, multiply_add=self._multiply_add)
        zero, bodies = b.constant(0, VectorType(i32, [self.lanes])), list(map(self.f.at, rows))
        starts = [zero if offset is None else b.splat(x[offset], self.lanes) for x in bodies]
        exact = run(
            [x for x in starts for _ in range(self.vectors)], multiply_add=self._multiply_add
        )
        return [
            b.fma(
                b.apply(arith.SIToFPOp, part, result=f32), bodies[n // self.vectors][scale], total
            )
            for n, (part, total) in enumerate(zip(exact, totals, strict=True))
        ]

    def _multiply_add(self, lhs: SSAValue, rhs: SSAValue, sums: SSAValue) -> SSAValue:
        numbers = StringAttr(self.dot.rhs.source_type.dtype.name)
        return self.b.apply(native.DotOp, lhs, rhs, sums, numbers=numbers)
