"""Operators that make a tensor from numbers. The result's type says its shape."""

from collections.abc import Sequence

from xdsl.dialects import math as ops

from ....dialects.aten.call import Number
from ....dialects.index import Expr, Index, maximum
from ....dialects.tensor import DType
from ..builder import KernelBuilder, Tensor
from ..scalar import Scalar
from .table import lowers


@lowers("scalar_tensor")
def constant(b: KernelBuilder, s: Number) -> Tensor:
    return b.define(lambda *_: b.scalar(s, b.result.dtype))


@lowers("full")
def full(b: KernelBuilder, size: Sequence[Index], fill_value: Number) -> Tensor:
    return constant(b, fill_value)


@lowers("full_like")
def full_like(b: KernelBuilder, input: Tensor, fill_value: Number) -> Tensor:
    return constant(b, fill_value)


@lowers("empty")
def empty(b: KernelBuilder, size: Sequence[Index]) -> Tensor:
    return constant(b, 0)


@lowers("empty_permuted")
def empty_permuted(
    b: KernelBuilder, size: Sequence[Index], physical_layout: Sequence[int]
) -> Tensor:
    return constant(b, 0)


@lowers("empty_strided")
def empty_strided(b: KernelBuilder, size: Sequence[Index], stride: Sequence[Index]) -> Tensor:
    return constant(b, 0)


@lowers("arange")
def arange(b: KernelBuilder, start: Number, end: Number, step: Number = 1) -> Tensor:
    if not isinstance(start, float) and not isinstance(step, float):
        return b.define(lambda i: b.scalar(i * step + start, b.result.dtype))
    wide = DType.f64 if b.result.dtype.is_float else DType.i64
    return b.define(lambda i: b.scalar(i, wide) * b.scalar(step, wide) + b.scalar(start, wide))


@lowers("linspace")
def linspace(
    b: KernelBuilder, start: Tensor | Number, end: Tensor | Number, steps: Index
) -> Tensor:
    """Lowers `linspace`. PyTorch's decomposition uses float32, and rounds some integers wrongly."""
    dtype = b.result.dtype
    wide = dtype.computed if dtype.is_float else DType.f64

    def element(i: Expr) -> Scalar:
        first, last = (b.operand(x, (), dtype).to(wide) for x in (start, end))
        step = (last - first) / b.scalar(maximum(steps - 1, 1), wide)
        is_early = b.integer(i) < b.integer(maximum(steps // 2, 1))
        count = is_early.select(b.scalar(i, wide), b.scalar(i + 1 - steps, wide))
        return step.apply(ops.FmaOp, count, is_early.select(first, last))

    return b.define(element)
