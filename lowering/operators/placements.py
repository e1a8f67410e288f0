"""Operators that lay one tensor over another. Export turns writes through views into these."""

from collections.abc import Sequence

from ...dialects.aten.call import Number
from ...dialects.index import Expr, Index, at_most, maximum, minimum, product
from ...dialects.tensor import DType
from ..kernel_builder import Formula, KernelBuilder, Tensor
from ..scalar import Scalar
from .table import lowers
from .views import from_start, replaced


def placed(
    part: Tensor, starts: Sequence[Index], steps: Sequence[Index], elsewhere: Formula
) -> Formula:
    """The formula of a tensor that holds `part[j]` at `starts + j * steps`."""
    b = part.builder
    if product(part.shape) == 0:
        return elsewhere
    for extent in part.shape:
        b.require(extent - 1, f"its part of length {extent} not to be empty")

    def element(*i: Expr) -> Scalar:
        # The part is read at its nearest position, which counts only if it is the exact one.
        nearest = [
            minimum(maximum(position - start, 0) // step, extent - 1)
            for position, start, step, extent in zip(i, starts, steps, part.shape, strict=True)
        ]
        value, other = part[nearest], elsewhere(*i)
        for position, start, step, j in zip(i, starts, steps, nearest, strict=True):
            if (miss := position - start - j * step) != 0:
                value = b.scalar(miss, DType.i64).select(other, value)
        return value

    return element


@lowers("copy")
def copy(b: KernelBuilder, input: Tensor, src: Tensor) -> Tensor:
    return b.define(src.broadcast)


@lowers("constant_pad_nd")
def pad(b: KernelBuilder, input: Tensor, pad: Sequence[Index], value: Number = 0) -> Tensor:
    starts = [0] * (input.rank - len(pad) // 2) + list(pad[::2])[::-1]
    return b.define(
        placed(input, starts, [1] * input.rank, lambda *_: b.scalar(value, input.dtype))
    )


@lowers("slice_scatter")
def slice_scatter(
    b: KernelBuilder,
    input: Tensor,
    src: Tensor,
    dim: int = 0,
    start: Index | None = None,
    end: Index | None = None,
    step: Index = 1,
) -> Tensor:
    first = from_start(0 if start is None else start, input.shape[dim])
    starts, steps = replaced([0] * input.rank, dim, first), replaced([1] * input.rank, dim, step)
    return b.define(placed(src, starts, steps, input.broadcast))


@lowers("diagonal_scatter")
def diagonal_scatter(
    b: KernelBuilder, input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    length = src.shape[-1]
    if at_most(length, 0):
        return b.define(input.broadcast)
    b.require(length - 1, f"its diagonal of length {length} not to be empty")

    def element(*i: Expr) -> Scalar:
        others = [at for n, at in enumerate(i) if n not in (dim1 % len(i), dim2 % len(i))]
        nearest = minimum(i[dim1] if offset >= 0 else i[dim2], length - 1)
        miss = b.scalar(i[dim2] - i[dim1] - offset, DType.i64)
        return miss.select(input[i], src[[*others, nearest]])

    return b.define(element)
