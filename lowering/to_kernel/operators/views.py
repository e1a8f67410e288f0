"""Operators that move elements without changing them. Each is an index map."""

from collections.abc import Callable, Sequence
from itertools import accumulate

from ....dialects.index import (
    Expr,
    Index,
    Shape,
    flatten,
    from_start,
    minimum,
    product,
    unequal,
    unflatten,
    unpermute,
)
from ....dialects.tensor import DType, shape_of
from ..builder import KernelBuilder, Tensor
from ..scalar import Scalar
from .table import lowers


def replaced(index: Sequence[Index], axis: int, *positions: Index) -> list[Expr]:
    axis %= len(index)
    return list(map(Expr.of, [*index[:axis], *positions, *index[axis + 1 :]]))


def reshaped(input: Tensor, shape: Sequence[Index], dtype: DType | None = None) -> Tensor:
    return input.builder.map(
        shape, lambda *i: input[unflatten(flatten(i, shape), input.shape)], dtype or input.dtype
    )


def flattened(input: Tensor) -> Tensor:
    return reshaped(input, [product(input.shape)])


def at_least_1d(input: Tensor) -> Tensor:
    """`input`, or a 0-d one as 1-d, since PyTorch lets a 0-d tensor have the axes 0 and -1."""
    return input if input.rank else flattened(input)


def permuted(input: Tensor, order: Sequence[int]) -> Tensor:
    shape = [input.shape[axis] for axis in order]
    return input.builder.map(shape, lambda *i: input[unpermute(i, order)], input.dtype)


def moved(input: Tensor, source: int, destination: int) -> Tensor:
    """`input` with the axis `source` moved to `destination`, as by `torch.movedim`."""
    order = [axis for axis in range(input.rank) if axis != source % input.rank]
    order.insert(destination % input.rank, source % input.rank)
    return permuted(input, order)


@lowers("alias", "clone")
def reshape(b: KernelBuilder, input: Tensor) -> Tensor:
    return reshaped(input, b.result.shape, b.result.dtype)


@lowers("view")
def view(b: KernelBuilder, input: Tensor, size: Sequence[Index]) -> Tensor:
    return reshape(b, input)


@lowers("unsqueeze")
def unsqueeze(b: KernelBuilder, input: Tensor, dim: int) -> Tensor:
    return reshape(b, input)


@lowers("squeeze")
def squeeze(b: KernelBuilder, input: Tensor, dim: int | Sequence[int]) -> Tensor:
    for axis in ([dim] if isinstance(dim, int) else dim) if input.rank else ():
        if (extent := input.shape[axis]).is_data_dependent:
            b.require(unequal(extent, 1), f"{extent} not to be 1, which would change the rank")
    return reshape(b, input)


@lowers("expand")
def expand(b: KernelBuilder, input: Tensor, size: Sequence[Index]) -> Tensor:
    return b.define(input.broadcast)


@lowers("permute")
def permute(b: KernelBuilder, input: Tensor, dims: Sequence[int]) -> Tensor:
    return b.define(lambda *i: input[unpermute(i, [axis % input.rank for axis in dims])])


@lowers("flip")
def flip(b: KernelBuilder, input: Tensor, dims: Sequence[int]) -> Tensor:
    flipped = {axis % max(input.rank, 1) for axis in dims}
    return b.define(
        lambda *i: input[
            [input.shape[n] - 1 - at if n in flipped else at for n, at in enumerate(i)]
        ]
    )


@lowers("roll")
def roll(
    b: KernelBuilder, input: Tensor, shifts: Sequence[Index], dims: Sequence[int] = ()
) -> Tensor:
    source = input if dims and input.rank else flattened(input)

    def element(*i: Expr) -> Scalar:
        index = list(i)
        for shift, dim in zip(shifts, dims or [0], strict=True):
            index[dim] = (index[dim] + Expr.of(-shift) % source.shape[dim]) % source.shape[dim]
        return source[index]

    return reshape(b, b.map(source.shape, element, input.dtype))


@lowers("unfold")
def unfold(b: KernelBuilder, input: Tensor, dimension: int, size: Index, step: Index) -> Tensor:
    if input.rank == 0:
        return b.define(input.broadcast)
    b.require(input.shape[dimension] - size, f"a length of {size} or more")
    return b.define(lambda *i: input[replaced(i[:-1], dimension, i[:-1][dimension] * step + i[-1])])


def strided_index(
    storage: Tensor, size: Sequence[Index], stride: Sequence[Index], offset: Index | None
) -> Callable[..., Shape]:
    """The map from an index in a strided view to the index in `storage`, with its bounds checks.

    The frontend has put `storage` in memory order.
    """

    def position(*i: Index) -> Expr:
        return Expr.of(sum(at * step for at, step in zip(i, stride, strict=True)) + (offset or 0))

    if product(size) != 0:
        storage.builder.require(offset or 0, "a view that starts inside its tensor")
        beyond = position(*(extent - 1 for extent in size)) + 1
        storage.builder.require(product(storage.shape) - beyond, f"{beyond} elements or more")
    return lambda *i: unflatten(position(*i), storage.shape)


@lowers("as_strided")
def as_strided(
    b: KernelBuilder,
    input: Tensor,
    size: Sequence[Index],
    stride: Sequence[Index],
    storage_offset: Index | None = None,
) -> Tensor:
    index = strided_index(input, size, stride, storage_offset)
    return b.define(lambda *i: input[index(*i)])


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


def diagonal_index(rank: int, offset: int, dim1: int, dim2: int) -> Callable[..., list[Expr]]:
    def index(*i: Expr) -> list[Expr]:
        along, others = {dim1 % rank: max(-offset, 0), dim2 % rank: max(offset, 0)}, iter(i)
        return [i[-1] + along[n] if n in along else next(others) for n in range(rank)]

    return index


@lowers("diagonal")
def diagonal(
    b: KernelBuilder, input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    return b.define(lambda *i: input[diagonal_index(input.rank, offset, dim1, dim2)(*i)])


@lowers("repeat")
def repeat(b: KernelBuilder, input: Tensor, repeats: Sequence[Index]) -> Tensor:
    def element(*i: Expr) -> Scalar:
        own = zip(i[len(i) - input.rank :], input.shape, strict=True)
        return input[[position % extent for position, extent in own]]

    return b.define(element)
