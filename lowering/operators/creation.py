"""Operators that make a tensor from numbers. The result's type says its shape."""

from collections.abc import Sequence

from ...dialects.aten.call import Number
from ...dialects.index import Index
from ...dialects.tensor import DType
from ..kernel_builder import KernelBuilder, Tensor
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


@lowers("arange")
def arange(b: KernelBuilder, start: Number, end: Number, step: Number = 1) -> Tensor:
    if not isinstance(start, float) and not isinstance(step, float):
        return b.define(lambda i: b.scalar(i * step + start, b.result.dtype))
    wide = DType.f64 if b.result.dtype.is_float else DType.i64
    return b.define(lambda i: b.scalar(i, wide) * b.scalar(step, wide) + b.scalar(start, wide))
