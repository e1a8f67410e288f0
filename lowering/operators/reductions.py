"""Operators that reduce along axes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from xdsl.dialects import math as ops

from ...dialects.aten import reduced_axes, reduced_shape
from ...dialects.aten.call import AtenOp
from ...dialects.index import Expr, Shape, product
from ...dialects.kernel import Combiner
from ...dialects.tensor import DType
from ..kernel_builder import Formula, KernelBuilder, Tensor
from ..scalar import Scalar
from .table import lowers
from .views import reshape

Dims: TypeAlias = int | Sequence[int] | None


@dataclass(frozen=True)
class Rows:
    """Reductions of a formula over `axes` of `shape`. The results keep those axes, at extent 1."""

    b: KernelBuilder
    shape: Shape
    axes: Sequence[int]

    @staticmethod
    def of(input: Tensor, dim: Dims) -> "Rows":
        return Rows(input.builder, input.shape, reduced_axes(input.rank, dim))

    @property
    def extents(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.axes)

    def each(self, reduce: Callable[[Formula], Scalar], formula: Formula) -> Tensor:
        def row(*i: Expr) -> Scalar:
            def element(*k: Expr) -> Scalar:
                return formula(
                    *(dict(enumerate(i)) | dict(zip(self.axes, k, strict=True))).values()
                )

            return reduce(element)

        return self.b.map(reduced_shape(self.shape, self.axes, keepdim=True), row)

    def sum(self, formula: Formula, dtype: DType) -> Tensor:
        return self.each(lambda element: self.b.sum(self.extents, element, dtype), formula)

    def mean(self, formula: Formula, dtype: DType, correction: float = 0) -> Tensor:
        def reduce(element: Formula) -> Scalar:
            count = self.b.scalar(product(self.extents), dtype.computed)
            divisor = (count - correction).maximum(0) if correction else count
            return self.b.sum(self.extents, element, dtype) / divisor

        return self.each(reduce, formula)

    def extreme(self, combiner: Combiner, formula: Formula, dtype: DType) -> Tensor:
        signed = DType.i32 if dtype.is_unsigned else dtype

        def reduce(element: Formula) -> Scalar:
            return self.b.reduce(combiner, self.extents, lambda *k: element(*k).to(signed)).to(
                dtype
            )

        return self.each(reduce, formula)

    def moments(self, x: Tensor, correction: float = 0) -> tuple[Tensor, Tensor]:
        """Mean and variance, in two passes: E[x²] - E[x]² would cancel when the mean is large."""
        mean = self.mean(x.broadcast, x.dtype)

        def square(*i: Expr) -> Scalar:
            deviation = x[i] - mean.broadcast(*i)
            return deviation * deviation

        return mean, self.mean(square, x.dtype, correction)


@lowers("sum")
def sum_(b: KernelBuilder, input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return reshape(b, Rows.of(input, dim).sum(input.broadcast, b.result.dtype))


@lowers("mean")
def mean(b: KernelBuilder, input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return reshape(b, Rows.of(input, dim).mean(input.broadcast, b.result.dtype))


@lowers("var")
def var(
    b: KernelBuilder,
    input: Tensor,
    dim: Dims = None,
    correction: float | None = None,
    keepdim: bool = False,
) -> Tensor:
    return reshape(
        b, Rows.of(input, dim).moments(input, 1 if correction is None else correction)[1]
    )


def _unusual_order(op: AtenOp) -> str | None:
    return None if op.arguments["ord"] in (1, 2) else "an order other than 1 or 2"


@lowers("linalg_vector_norm", refusal=_unusual_order)
def vector_norm(
    b: KernelBuilder, input: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False
) -> Tensor:
    rows, dtype = Rows.of(input, dim), b.result.dtype
    if ord == 1:
        return reshape(b, rows.sum(lambda *i: input[i].apply(ops.AbsFOp), dtype))
    squares = rows.sum(lambda *i: input[i].to(dtype) * input[i], dtype)
    return reshape(b, b.map(squares.shape, lambda *i: squares[i].apply(ops.SqrtOp)))


@lowers("amax")
def amax(b: KernelBuilder, input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return reshape(b, Rows.of(input, dim).extreme("max", input.broadcast, input.dtype))


@lowers("amin")
def amin(b: KernelBuilder, input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return reshape(b, Rows.of(input, dim).extreme("min", input.broadcast, input.dtype))


@lowers("any")
def any_(b: KernelBuilder, input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    rows = Rows(b, input.shape, ()) if dim == () else Rows.of(input, dim)  # here, none means none
    return reshape(b, rows.sum(lambda *i: input[i].to(DType.bool), DType.bool))


@lowers("cumsum")
def cumsum(b: KernelBuilder, input: Tensor, dim: int) -> Tensor:
    if input.rank == 0 or product(input.shape) == 0:
        return reshape(b, input)
    dtype, axis = b.result.dtype, dim % input.rank
    total = DType.f64 if dtype.is_float else DType.i64
    sums = b.scan(
        (*input.shape[:axis], *input.shape[axis + 1 :], input.shape[axis]),
        lambda *i: input[[*i[:axis], i[-1], *i[axis:-1]]].to(dtype).to(total),
    )
    return b.define(lambda *i: sums[[*i[:axis], *i[axis + 1 :], i[axis]]])


def _softmax_parts(input: Tensor, dim: int) -> tuple[Formula, Tensor]:
    """x - max(x), and the sum of its exp."""
    rows = Rows.of(input, dim)
    top = rows.extreme("max", input.broadcast, input.dtype)

    def shifted(*i: Expr) -> Scalar:
        return input[i] - top.broadcast(*i)

    return shifted, rows.sum(lambda *i: shifted(*i).apply(ops.ExpOp), input.dtype)


@lowers("_softmax")
def softmax(b: KernelBuilder, input: Tensor, dim: int) -> Tensor:
    shifted, total = _softmax_parts(input, dim)
    return b.map(input.shape, lambda *i: shifted(*i).apply(ops.ExpOp) / total.broadcast(*i))


@lowers("_log_softmax")
def log_softmax(b: KernelBuilder, input: Tensor, dim: int) -> Tensor:
    shifted, total = _softmax_parts(input, dim)
    return b.define(lambda *i: shifted(*i) - total.broadcast(*i).apply(ops.LogOp))
