"""Operators that reduce along axes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from xdsl.dialects import math as ops

from ....dialects.aten import reduced_axes, reduced_shape
from ....dialects.index import Expr, Shape, flatten, product
from ....dialects.kernel import Combiner
from ....dialects.tensor import DType
from ..builder import Formula, KernelBuilder, Tensor
from ..scalar import Scalar
from .table import lowers
from .views import reshape, reshaped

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
        """The maximum or the minimum of each row. NaN propagates in both."""
        signed = DType.i32 if dtype.is_unsigned else dtype

        def reduce(element: Formula) -> Scalar:
            return self.b.reduce(combiner, self.extents, lambda *k: element(*k).to(signed)).to(
                dtype
            )

        return self.each(reduce, formula)

    def position(self, *i: Expr) -> Scalar:
        """The position of the element `i` within its row."""
        return self.b.integer(flatten([i[axis] for axis in self.axes], self.extents))

    def first_where(self, holds: Formula) -> Tensor:
        """The first position in each row where `holds` is true, or else the row's length."""
        length = product(self.extents)
        return self.extreme(
            "min", lambda *i: holds(*i).select(self.position(*i), self.b.integer(length)), DType.i64
        )

    def extreme_and_position(self, combiner: Combiner, x: Tensor) -> list[Tensor]:
        """Each row's maximum or minimum, and its position: the first among ties or NaNs."""
        self.require_elements()
        best = self.extreme(combiner, x.broadcast, x.dtype)
        return [best, self.first_where(lambda *i: x[i].equals(best.broadcast(*i)) | x[i].is_nan)]

    def require_elements(self) -> None:
        for extent in self.extents:
            self.b.require(extent - 1, f"a length of {extent} not to be 0")

    def moments(
        self, x: Tensor, correction: float = 0, dtype: DType | None = None
    ) -> tuple[Tensor, Tensor]:
        """Mean and variance, in two passes: E[x²] - E[x]² would cancel when the mean is large."""
        mean = self.mean(x.broadcast, dtype or x.dtype)

        def square(*i: Expr) -> Scalar:
            deviation = x[i].to(mean.dtype) - mean.broadcast(*i)
            return deviation * deviation

        return mean, self.mean(square, mean.dtype, correction)


@lowers("sum")
def sum_(b: KernelBuilder, input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return reshape(b, Rows.of(input, dim).sum(input.broadcast, b.result.dtype))


@lowers("mean")
def mean(b: KernelBuilder, input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return reshape(b, Rows.of(input, dim).mean(input.broadcast, b.result.dtype))


@lowers("prod")
def prod(b: KernelBuilder, input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    rows, dtype = Rows.of(input, dim), b.result.dtype
    wide = DType.f64 if dtype.is_float else dtype
    products = rows.each(
        partial(b.reduce, "prod", rows.extents), lambda *i: input[i].to(dtype).to(wide)
    )
    return reshape(b, products)


@lowers("var_mean")
def var_mean(
    b: KernelBuilder,
    input: Tensor,
    dim: Dims = None,
    correction: float | None = None,
    keepdim: bool = False,
) -> list[Tensor]:
    """Variance and mean, in float64 as in PyTorch. A float32 mean would add to the variance."""
    moments = Rows.of(input, dim).moments(input, 1 if correction is None else correction, DType.f64)
    return [reshape(b, moment) for moment in reversed(moments)]


@lowers("var")
def var(
    b: KernelBuilder,
    input: Tensor,
    dim: Dims = None,
    correction: float | None = None,
    keepdim: bool = False,
) -> Tensor:
    return var_mean(b, input, dim, correction)[0]


@lowers("linalg_vector_norm")
def vector_norm(
    b: KernelBuilder, input: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False
) -> Tensor:
    rows, dtype = Rows.of(input, dim), b.result.dtype.computed

    def size(*i: Expr) -> Scalar:
        return abs(input[i].to(dtype))

    if ord != 0 and product(rows.extents) == 1:
        return reshape(b, b.map(input.shape, size, dtype))
    if math.isinf(ord):
        return reshape(b, rows.extreme("max" if ord > 0 else "min", size, dtype))
    if ord in (0, 1):
        return reshape(b, rows.sum(size if ord else lambda *i: input[i].to(DType.bool), dtype))
    if ord == 2:
        squares = rows.sum(lambda *i: input[i].to(dtype) * input[i], dtype)
        return reshape(b, b.map(squares.shape, lambda *i: squares[i].apply(ops.SqrtOp)))
    powers = rows.sum(lambda *i: size(*i).apply(ops.PowFOp, ord), dtype)
    return reshape(b, b.map(powers.shape, lambda *i: powers[i].apply(ops.PowFOp, 1 / ord)))


def _extremes(combiner: Combiner) -> None:
    @lowers(f"a{combiner}", combiner)
    def value(b: KernelBuilder, input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        (rows := Rows.of(input, dim)).require_elements()
        return reshape(b, rows.extreme(combiner, input.broadcast, input.dtype))

    @lowers(f"{combiner}.dim")
    def both(b: KernelBuilder, input: Tensor, dim: Dims, keepdim: bool = False) -> list[Tensor]:
        found = Rows.of(input, dim).extreme_and_position(combiner, input)
        return [reshaped(tensor, b.result.shape) for tensor in found]

    @lowers(f"arg{combiner}")
    def position(
        b: KernelBuilder, input: Tensor, dim: Dims = None, keepdim: bool = False
    ) -> Tensor:
        return both(b, input, dim)[1]


_extremes("max")
_extremes("min")


@lowers("any")
def any_(b: KernelBuilder, input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    rows = Rows(b, input.shape, ()) if dim == () else Rows.of(input, dim)  # here, none means none
    return reshape(b, rows.sum(lambda *i: input[i].to(DType.bool), DType.bool))


def _softmax_parts(input: Tensor, dim: int) -> tuple[Formula, Tensor]:
    """The formula `x - max(x)`, and the tensor `sum(exp(x - max(x)))`, along `dim`."""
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
