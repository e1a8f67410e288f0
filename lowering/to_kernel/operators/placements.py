"""Operators that lay one tensor over another. Export turns writes through views into these."""

import operator
from collections.abc import Sequence
from itertools import accumulate

from xdsl.ir import Operation

from ....dialects.aten import AliasingOp
from ....dialects.aten.call import Number
from ....dialects.graph import WriteOp
from ....dialects.index import Expr, Index, at_most, ceil_div, from_start, maximum, minimum, product
from ..builder import Formula, KernelBuilder, Tensor
from ..scalar import Scalar
from .table import lowers
from .views import diagonal_index, replaced, strided_index

# Each part that is joined by selection is read for every element of the result.
MOST_PARTS_TO_SELECT = 8
_UPDATES = "aten.slice_scatter", "aten.index_put", "aten.scatter", "aten.copy"
_MOST_OPS_SEARCHED = 64


def placed(
    part: Tensor,
    shape: Sequence[Index],
    starts: Sequence[Index],
    steps: Sequence[Index],
    elsewhere: Formula,
) -> Tensor:
    """The tensor of `shape` that holds `part[j]` at `starts + j * steps`, as far as that fits."""
    b = part.builder
    if not _is_never_empty(part):
        return _written(part, b.map(shape, elsewhere, part.dtype), starts, steps)

    def element(*i: Expr) -> Scalar:
        # The part is read at its nearest position, which counts only if it is the exact one.
        nearest = [
            minimum(maximum(position - start, 0) // step, extent - 1)
            for position, start, step, extent in zip(i, starts, steps, part.shape, strict=True)
        ]
        value, other = part[nearest], elsewhere(*i)
        for position, start, step, j in zip(i, starts, steps, nearest, strict=True):
            if (miss := position - start - j * step) != 0:
                value = b.integer(miss).select(other, value)
        return value

    return b.map(shape, element, part.dtype)


def _is_never_empty(part: Tensor) -> bool:
    return all(at_most(1, extent) for extent in part.shape)


def _written(part: Tensor, base: Tensor, starts: Sequence[Index], steps: Sequence[Index]) -> Tensor:
    """`placed` as a scatter. It fuses with no reader, but reads only elements that exist."""
    firsts = [ceil_div(maximum(-start, 0), step) for start, step in zip(starts, steps, strict=True)]
    extents = tuple(
        maximum(minimum(extent, ceil_div(room - start, step)) - first, 0)
        for extent, room, start, step, first in zip(
            part.shape, base.shape, starts, steps, firsts, strict=True
        )
    )

    def update(*i: Expr) -> tuple[list[Expr], Scalar]:
        j = [at + first for at, first in zip(i, firsts, strict=True)]
        placing = zip(j, starts, steps, strict=True)
        return [at * step + start for at, start, step in placing], part[j]

    return part.builder.scatter("distinct", base, extents, update)


def padded(input: Tensor, shape: Sequence[Index], starts: Sequence[Index], value: Number) -> Tensor:
    b = input.builder
    if repr(value) in ("0", "0.0") and input.dtype.is_float and _is_never_empty(input):
        return b.map(
            shape,
            lambda *i: b.load(input, list(map(operator.sub, i, starts)), padded=True),
            input.dtype,
        )
    return placed(input, shape, starts, [1] * input.rank, lambda *_: b.scalar(value, input.dtype))


@lowers("cat")
def cat(b: KernelBuilder, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts = [part for part in tensors if product(part.shape) != 0]
    firsts = list(accumulate((part.shape[dim] for part in parts), initial=Expr()))
    if len(parts) > MOST_PARTS_TO_SELECT or not all(at_most(1, part.shape[dim]) for part in parts):
        joined = b.result if parts else b.fill(b.result.shape, 0, b.result.dtype)
        for part, first in zip(parts, firsts, strict=False):
            joined = b.scatter(
                "distinct",
                joined,
                part.shape,
                lambda *i: (replaced(i, dim, i[dim] + first), part[i]),
            )
        assert isinstance(joined, Tensor)
        return joined

    def element(*i: Expr) -> Scalar:
        # Every part is read, at its nearest position, and the one that holds `i` is kept.
        def read(part: Tensor, first: Index) -> Scalar:
            nearest = maximum(minimum(i[dim] - first, part.shape[dim] - 1), 0)
            return part[replaced(i, dim, nearest)].to(b.result.dtype)

        value = read(parts[0], 0)
        for part, first in zip(parts[1:], firsts[1:], strict=False):
            value = (b.integer(i[dim]) < b.integer(first)).select(value, read(part, first))
        return value

    return b.define(element)


@lowers("copy")
def copy(b: KernelBuilder, input: Tensor, src: Tensor) -> Tensor:
    return b.define(src.broadcast)


@lowers("constant_pad_nd")
def pad(b: KernelBuilder, input: Tensor, pad: Sequence[Index], value: Number = 0) -> Tensor:
    starts = [0] * (input.rank - len(pad) // 2) + list(pad[::2])[::-1]
    return padded(input, b.result.shape, starts, value)


def _extended(input: Tensor, padding: Sequence[Index], reflects: bool) -> Tensor:
    """`input` with its borders repeated, or else with what lies inside them mirrored."""
    b, first = input.builder, input.rank - len(padding) // 2
    for n, width in enumerate(padding):
        extent = input.shape[-1 - n // 2]
        b.require(extent - 1 - reflects * width, f"a length of {extent} to be enough to pad from")

    def source(at: Expr, extent: Expr, before: Index) -> Expr:
        nearest = maximum(minimum(at - before, extent - 1), 0)
        return 2 * nearest - (at - before) if reflects else nearest

    befores = padding[::2][::-1]
    return b.define(
        lambda *i: input[[*i[:first], *map(source, i[first:], input.shape[first:], befores)]]
    )


@lowers("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
def reflection_pad(b: KernelBuilder, input: Tensor, padding: Sequence[Index]) -> Tensor:
    return _extended(input, padding, reflects=True)


@lowers("replication_pad1d", "replication_pad2d", "replication_pad3d")
def replication_pad(b: KernelBuilder, input: Tensor, padding: Sequence[Index]) -> Tensor:
    return _extended(input, padding, reflects=False)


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
    if not _is_written_back(b.origin):
        return placed(src.copy(input.dtype), input.shape, starts, steps, input.broadcast)

    # Unlike a map, a scatter can work in the memory that it is written to.
    for extent, room, at, stride in zip(src.shape, input.shape, starts, steps, strict=True):
        reach = minimum(at, room) + (extent - 1) * stride + 1
        b.require(room - reach, f"a slice of length {extent} to fit within {room}")
    return b.scatter(
        "distinct", input, src.shape, lambda *i: (replaced(i, dim, i[dim] * step + first), src[i])
    )


def _is_written_back(op: Operation) -> bool:
    """Whether the result of `op` is written to an input or a state, through views and updates."""
    pending = list(seen := {op: None})
    for current in pending:
        for user in (use.operation for result in current.results for use in result.uses):
            if isinstance(user, WriteOp):
                return True
            if user not in seen and (isinstance(user, AliasingOp) or user.name in _UPDATES):
                seen[user] = None
                pending.append(user)
        if len(seen) > _MOST_OPS_SEARCHED:  # so long a chain of updates is best done in place
            return True
    return False


@lowers("diagonal_scatter")
def diagonal_scatter(
    b: KernelBuilder, input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    length = src.shape[-1]
    if not at_most(1, length):
        index = diagonal_index(input.rank, offset, dim1, dim2)
        return b.scatter("distinct", input, src.shape, lambda *i: (index(*i), src[i]))

    def element(*i: Expr) -> Scalar:
        others = [at for n, at in enumerate(i) if n not in (dim1 % len(i), dim2 % len(i))]
        nearest = minimum(i[dim1] if offset >= 0 else i[dim2], length - 1)
        miss = b.integer(i[dim2] - i[dim1] - offset)
        return miss.select(input[i], src[[*others, nearest]])

    return b.define(element)


@lowers("as_strided_scatter")
def as_strided_scatter(
    b: KernelBuilder,
    input: Tensor,
    src: Tensor,
    size: Sequence[Index],
    stride: Sequence[Index],
    storage_offset: Index | None = None,
) -> Tensor:
    index = strided_index(input, size, stride, storage_offset)
    return b.scatter("set", input, src.shape, lambda *i: (index(*i), src[i]))
