"""Operators that count or locate the true elements of a mask."""

from collections.abc import Sequence

from ....dialects.index import Expr, Index, Shape, flatten, product, unflatten
from ....dialects.tensor import DType
from ..builder import KernelBuilder, Tensor
from ..scalar import Scalar
from .placements import padded
from .table import lowers
from .views import flattened


def _flags(mask: Tensor, shape: Sequence[Index]) -> Tensor:
    return flattened(mask.builder.map(shape, mask.broadcast, DType.bool))


def _running_count(flags: Tensor) -> Tensor:
    return flags.builder.scan("sum", flags.shape, lambda i: flags[i], DType.i64)


def _positions(mask: Tensor, shape: Shape, count: Expr) -> Tensor:
    """The row-major positions of the first `count` true elements, or -1 where there are fewer."""
    b, flags = mask.builder, _flags(mask, shape)
    counts = _running_count(flags)

    def update(i: Expr) -> tuple[list[Expr], Scalar]:  # all others go to one spare place
        return [b.position(flags[i].select(counts[i] - 1, -1), count + 1)], b.integer(i)

    return b.scatter("set", b.fill([count + 1], -1, DType.i64), flags.shape, update)


def _index_at(b: KernelBuilder, position: Scalar, shape: Shape) -> Shape:
    return unflatten(b.position(position, product(shape)), shape)


def coordinates(mask: Tensor) -> list[Tensor]:
    """The indices of the true elements, as one tensor for each axis."""
    b = mask.builder
    total = b.map([], lambda: b.sum(mask.shape, lambda *i: mask[i].to(DType.bool), DType.i64))
    count = b.size_from_data(total, "selected")
    positions = _positions(mask, mask.shape, count)
    return [
        b.map([count], lambda n: b.integer(_index_at(b, positions[n], mask.shape)[axis]))
        for axis in range(mask.rank)
    ]


@lowers("nonzero_static")
def nonzero_static(b: KernelBuilder, input: Tensor, size: Index, fill_value: int = -1) -> Tensor:
    positions = _positions(input, input.shape, Expr.of(size))

    def element(n: Expr, axis: Expr) -> Scalar:
        index = list(map(b.integer, _index_at(b, positions[n], input.shape)))
        value = index[0]
        for later in range(1, input.rank):
            value = b.integer(axis).equals(later).select(index[later], value)
        return (positions[n] < 0).select(fill_value, value)

    return b.define(element)


@lowers("nonzero")
def nonzero(b: KernelBuilder, input: Tensor) -> Tensor:
    """Lowers `nonzero`. The frontend has counted the nonzero elements, for the result's type."""
    return nonzero_static(b, input, b.result.shape[0])


@lowers("masked_scatter")
def masked_scatter(b: KernelBuilder, input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    shape, supply = b.result.shape, product(source.shape)
    counts = _running_count(_flags(mask, shape))
    b.ensure(
        counts.shape,
        lambda i: counts[i] <= b.integer(supply),
        "has a mask that selects more elements than its source holds",
    )
    values = padded(flattened(source), [supply + 1], [1], 0)

    def element(*i: Expr) -> Scalar:
        value = values[b.position(counts[flatten(i, shape)], supply + 1)]
        return mask.broadcast(*i).select(value, input.broadcast(*i))

    return b.define(element)
