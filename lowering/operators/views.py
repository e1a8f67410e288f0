"""Operators that move elements without changing them. Each is an index map."""

from collections.abc import Sequence
from itertools import accumulate

from ...dialects.index import (
    Expr,
    Index,
    Shape,
    at_most,
    flatten,
    maximum,
    minimum,
    product,
    unflatten,
    unpermute,
)
from ...dialects.tensor import DType, shape_of
from ..kernel_builder import KernelBuilder, Tensor
from ..scalar import Scalar
from .table import lowers


def replaced(index: Sequence[Index], axis: int, *positions: Index) -> list[Index]:
    axis %= len(index)
    return [*index[:axis], *positions, *index[axis + 1 :]]


def from_start(position: Index, extent: Expr) -> Expr:
    """Resolve a position that counts from the end if it is negative."""
    if at_most(0, position):
        return Expr.of(position)
    if at_most(position, -1):
        return maximum(extent + position, 0)
    return maximum(position, -extent) % extent


@lowers("alias", "clone")
def reshape(b: KernelBuilder, input: Tensor) -> Tensor:
    return b.define(lambda *i: input[unflatten(flatten(i, b.result.shape), input.shape)])


@lowers("view")
def view(b: KernelBuilder, input: Tensor, size: Sequence[Index]) -> Tensor:
    return reshape(b, input)


@lowers("squeeze", "unsqueeze")
def squeeze(b: KernelBuilder, input: Tensor, dim: int | Sequence[int]) -> Tensor:
    return reshape(b, input)


@lowers("expand")
def expand(b: KernelBuilder, input: Tensor, size: Sequence[Index]) -> Tensor:
    return b.define(input.broadcast)


@lowers("permute")
def permute(b: KernelBuilder, input: Tensor, dims: Sequence[int]) -> Tensor:
    order = [axis % input.rank for axis in dims]
    return b.define(lambda *i: input[unpermute(i, order)])


@lowers("select")
def select(b: KernelBuilder, input: Tensor, dim: int, index: Index) -> Tensor:
    axis, extent = dim % input.rank, input.shape[dim]
    b.require(minimum(extent - index - 1, extent + index), f"index {index} to lie within {extent}")
    return b.define(lambda *i: input[[*i[:axis], from_start(index, extent), *i[axis:]]])


@lowers("slice")
def slice_(
    b: KernelBuilder,
    input: Tensor,
    dim: int = 0,
    start: Index | None = None,
    end: Index | None = None,
    step: Index = 1,
) -> Tensor:
    first = from_start(0 if start is None else start, input.shape[dim])
    return b.define(lambda *i: input[replaced(i, dim, first + i[dim] * step)])


@lowers("split_with_sizes")
def split(
    b: KernelBuilder, input: Tensor, split_sizes: Sequence[Index], dim: int = 0
) -> list[Tensor]:
    def part(shape: Shape, first: Index) -> Tensor:
        return b.map(shape, lambda *i: input[replaced(i, dim, first + i[dim])], input.dtype)

    return list(map(part, map(shape_of, b.origin.results), accumulate(split_sizes, initial=0)))


@lowers("diagonal")
def diagonal(
    b: KernelBuilder, input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    def element(*i: Expr) -> Scalar:
        along = {dim1 % input.rank: max(-offset, 0), dim2 % input.rank: max(offset, 0)}
        others = iter(i)
        return input[[i[-1] + along[n] if n in along else next(others) for n in range(input.rank)]]

    return b.define(element)


@lowers("repeat")
def repeat(b: KernelBuilder, input: Tensor, repeats: Sequence[Index]) -> Tensor:
    def element(*i: Expr) -> Scalar:
        own = zip(i[len(i) - input.rank :], input.shape, strict=True)
        return input[[position % extent for position, extent in own]]

    return b.define(element)


@lowers("cat")
def cat(b: KernelBuilder, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts = [part for part in tensors if product(part.shape) != 0]
    for part in parts:
        b.require(part.shape[dim] - 1, f"its part of length {part.shape[dim]} not to be empty")

    def element(*i: Expr) -> Scalar:
        # Every part is read, at its nearest position, and the one that holds `i` is kept.
        def read(part: Tensor, first: Index) -> Scalar:
            nearest = maximum(minimum(i[dim] - first, part.shape[dim] - 1), 0)
            return part[replaced(i, dim, nearest)].to(b.result.dtype)

        value, first = read(parts[0], 0), parts[0].shape[dim]
        for part in parts[1:]:
            before = b.scalar(i[dim], DType.i64) < b.scalar(first, DType.i64)
            value, first = before.select(value, read(part, first)), first + part.shape[dim]
        return value

    return b.define(element)
