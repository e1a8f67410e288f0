"""Operators that sort, or search in what is sorted. NaN counts as the greatest number."""

import math
from collections.abc import Callable

from ....dialects.aten.call import Number
from ....dialects.index import Expr, Index, at_most, maximum
from ....dialects.kernel import SortMode
from ....dialects.tensor import DType
from ..builder import Formula, KernelBuilder, Tensor
from ..scalar import Scalar
from .placements import padded
from .reductions import Rows
from .scans import as_rows, from_rows
from .table import common_dtype, lowers
from .views import flattened

# A search through a dynamic length takes this many steps.
LONGEST_SEARCH_BITS = 32


def _key(x: Scalar) -> Scalar:
    """The sort key of `x`: a signed integer with the same ordering."""
    if not x.dtype.is_float:
        return x.to(DType.i16) if x.dtype.is_unsigned else x
    integer = x.dtype.computed.as_integer
    size = abs(x).reinterpreted(integer)
    return x.is_nan.select(integer.limits[1], (x < 0).select(-size, size))


def _order(
    rows: Tensor, mode: SortMode, descending: bool = False, first: Index | None = None
) -> Tensor:
    b = rows.builder
    dtype = rows.dtype.computed.as_integer if rows.dtype.bits > 8 else DType.i16
    keys = b.map(rows.shape, lambda *i: ~_key(rows[i]) if descending else _key(rows[i]), dtype)
    if mode not in ("stable", "stable_if_long"):
        return b.sort(keys, mode, first)
    # Asking for the order twice gives a radix sort the room to move its items back and forth.
    twice = b.sort(b.map([2, *keys.shape], keys.broadcast, dtype), mode)
    return b.map(keys.shape, lambda *i: twice[0, *i], DType.i64)


def _along(rows: Tensor, position: Scalar, *i: Expr) -> Scalar:
    return rows[*i[:-1], rows.builder.position(position, rows.shape[-1])]


def _picked(rows: Tensor, count: Index, position: Formula, dim: int) -> list[Tensor]:
    """The operator's two results: `count` values from each row, and their positions."""
    b, shape = rows.builder, (*rows.shape[:-1], count)
    positions = b.map(shape, position, DType.i64)
    values = b.map(shape, lambda *i: _along(rows, positions[i], *i), rows.dtype)
    return [from_rows(values, dim), from_rows(positions, dim)]


@lowers("sort")
def sort(
    b: KernelBuilder,
    input: Tensor,
    dim: int = -1,
    descending: bool = False,
    stable: bool | None = None,
) -> list[Tensor]:
    rows = as_rows(input, dim)
    by_radix = (
        rows.rank == 1 and not descending and not (rows.dtype.is_float or rows.dtype is DType.bool)
    )
    mode = "stable" if stable else "stable_if_long" if by_radix else "unstable"
    return _picked(rows, rows.shape[-1], _order(rows, mode, descending).broadcast, dim)


@lowers("topk")
def topk(
    b: KernelBuilder,
    input: Tensor,
    k: Index,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
) -> list[Tensor]:
    rows, k = as_rows(input, dim), k if input.rank else 1
    b.require(rows.shape[-1] - k, f"a length of {k} or more, and not {rows.shape[-1]}")
    order = _order(rows, "unstable" if sorted else "unordered", largest, first=k)
    return _picked(rows, k, lambda *i: order[i], dim)


@lowers("kthvalue")
def kthvalue(
    b: KernelBuilder, input: Tensor, k: Index, dim: int = -1, keepdim: bool = False
) -> list[Tensor]:
    rows = as_rows(input, dim)
    b.require(rows.shape[-1] - k, f"a length of {k} or more, and not {rows.shape[-1]}")
    b.require(k - 1, f"{k} to be 1 or more")
    order = _order(rows, "nth", first=k)
    return _picked(rows, 1, lambda *i: order[*i[:-1], k - 1], dim)


@lowers("mode")
def mode(b: KernelBuilder, input: Tensor, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    rows = as_rows(input, dim)
    order = _order(rows, "unstable")

    def start_of_run(*i: Expr) -> Scalar:
        before = order[*i[:-1], maximum(i[-1] - 1, 0)]
        return (
            _along(rows, order[i], *i).equals(_along(rows, before, *i)).select(0, b.integer(i[-1]))
        )

    starts = b.scan("max", rows.shape, start_of_run, DType.i64)
    lengths = b.map(rows.shape, lambda *i: b.integer(i[-1]) - starts[i], DType.i64)
    _, end = Rows.of(rows, -1).extreme_and_position("max", lengths)
    return _picked(rows, 1, lambda *i: _along(order, end[i], *i), dim)


def _middle(rows: Tensor) -> Formula:
    """The position of each row's median, or else of its first NaN."""
    b, length, nth = rows.builder, rows.shape[-1], maximum(rows.shape[-1] - 1, 0) // 2
    order = _order(rows, "stable_nth", first=nth + 1)
    if not rows.dtype.is_float:
        return lambda *i: order[*i[:-1], nth]
    nan = Rows.of(rows, -1).first_where(lambda *i: rows[i].is_nan)
    return lambda *i: (nan[i] < b.integer(length)).select(nan[i], order[*i[:-1], nth])


def _middle_of_numbers(rows: Tensor) -> Formula:
    """The position of the median of what is not NaN. Its rank differs from row to row."""
    order, length = _order(rows, "stable"), rows.shape[-1]
    numbers = Rows.of(rows, -1).sum(lambda *i: ~rows[i].is_nan, DType.i64)

    def position(*i: Expr) -> Scalar:
        count = numbers[i].select(numbers[i], rows.builder.integer(length))
        return _along(order, (count - 1) >> 1, *i)

    return position


def _medians(name: str, middle: Callable[[Tensor], Formula]) -> None:
    @lowers(f"{name}.dim")
    def along(b: KernelBuilder, input: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
        rows = as_rows(input, dim)
        Rows.of(rows, -1).require_elements()
        return _picked(rows, 1, middle(rows), dim)

    @lowers(name)
    def of_all(b: KernelBuilder, input: Tensor) -> Tensor:
        row = flattened(input)
        if input.dtype.is_float and not at_most(1, row.shape[0]):  # the median of nothing is NaN
            row = padded(row, [maximum(row.shape[0], 1)], [0], math.nan)
        return along(b, row, 0)[0]


_medians("median", _middle)
_medians("nanmedian", _middle_of_numbers)


@lowers("searchsorted")
def searchsorted(
    b: KernelBuilder,
    sorted_sequence: Tensor,
    input: Tensor | Number,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    rows, length = sorted_sequence, sorted_sequence.shape[-1]
    dtype, is_right = common_dtype([rows, input]), right or side == "right"
    if sorter is not None:
        b.check(sorter, 0, length, "a sorter")
        rows = b.map(rows.shape, lambda *i: _along(sorted_sequence, sorter[i], *i), rows.dtype)
    if not at_most(1, length):  # so that there is something to read
        rows = padded(rows, [*rows.shape[:-1], length + 1], [0] * rows.rank, 0)
    b.require(
        (1 << LONGEST_SEARCH_BITS) - 1 - length, f"fewer than 2^{LONGEST_SEARCH_BITS} numbers"
    )

    def element(*i: Expr) -> Scalar:
        value, start, end = b.operand(input, i, dtype), b.integer(0), b.integer(length)
        for _ in range(
            LONGEST_SEARCH_BITS if length.constant is None else length.constant.bit_length()
        ):
            middle = (start + end) >> 1
            found = _along(rows, middle, *(i if rows.rank > 1 else ())).to(dtype)
            is_later = ~(found > value if is_right else found >= value) & (start < end)
            start, end = is_later.select(middle + 1, start), is_later.select(end, middle)
        return start

    return b.define(element)
