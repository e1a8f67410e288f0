"""Operators that write at positions held in another tensor. Each checks those first."""

from collections.abc import Sequence

from ....dialects.aten.call import Number
from ....dialects.index import Expr, Shape, product
from ....dialects.kernel import ScatterMode
from ....dialects.tensor import DType
from ..builder import KernelBuilder, Tensor, Update
from ..scalar import Scalar
from .arithmetic import floor_divide
from .gathers import AdvancedIndex, index_along, is_mask, require_fit
from .table import lowers
from .views import at_least_1d, reshape

_MODES: dict[str | None, ScatterMode] = {
    None: "set",
    **dict.fromkeys(["add", "sum", "mean"], "sum"),
    **dict.fromkeys(["multiply", "prod"], "prod"),
    "amax": "max",
    "amin": "min",
}


def _widened(base: Tensor, mode: ScatterMode) -> Tensor:
    """`base` in the dtype that the scatter accumulates in.

    Halves become float32, and u8 becomes i16, since the kernel compares integers as signed.
    """
    if mode == "set" or not (base.dtype.is_half or base.dtype is DType.u8):
        return base
    return base.copy(DType.f32 if base.dtype.is_half else DType.i16)


def _identity(mode: ScatterMode, dtype: DType) -> float:
    lowest, highest = dtype.limits
    return {"max": lowest, "min": highest}.get(mode, mode == "prod")


def _scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor | Number,
    reduce: str | None,
    include_self: bool = True,
) -> Tensor:
    b, mode, index = input.builder, _MODES[reduce], at_least_1d(index)
    if product(index.shape) == 0:  # then it may have any rank
        return reshape(b, input)
    result = _widened(at_least_1d(input), mode)
    at = index_along(result, dim, index)

    def of(values: Tensor | Number, dtype: DType) -> Update:
        if not isinstance(values, Tensor):
            return lambda *i: (at(*i), b.scalar(values, dtype))
        values = at_least_1d(values)
        for needed, present in zip(index.shape, values.shape, strict=True):
            b.require(present - needed, f"an index of length {needed} to fit within {present}")
        return lambda *i: (at(*i), values[i])

    if not include_self:
        result = b.scatter(
            "set", result, index.shape, of(_identity(mode, result.dtype), result.dtype)
        )
    result = b.scatter(mode, result, index.shape, of(source, input.dtype))
    if reduce != "mean":
        return result if input.rank else reshape(b, result)
    counts = b.scatter(
        "sum", b.fill(result.shape, include_self, DType.i64), index.shape, of(1, DType.i64)
    )

    def mean(*i: Expr) -> Scalar:
        count = counts[i].maximum(1)
        return (
            result[i] / count
            if input.dtype.is_float
            else floor_divide(result[i].to(input.dtype).to(DType.i64), count)
        )

    return reshape(b, b.map(result.shape, mean))


@lowers("scatter")
def scatter(
    b: KernelBuilder,
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | None = None,
    value: Number = 0,
    reduce: str | None = None,
) -> Tensor:
    return _scatter(input, dim, index, value if src is None else src, reduce)


@lowers("scatter_add")
def scatter_add(b: KernelBuilder, input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return _scatter(input, dim, index, src, "sum")


@lowers("scatter_reduce")
def scatter_reduce(
    b: KernelBuilder,
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    include_self: bool = True,
) -> Tensor:
    return _scatter(input, dim, index, src, reduce, include_self)


def _only_selects(given: dict[int, Tensor], values: Shape, rank: int) -> bool:
    """Whether there is one mask, and every element that it selects gets the same values."""
    (axis, mask), *others = given.items()
    counted = values[: max(len(values) - (rank - axis - mask.rank), 0)]
    return not others and is_mask(mask) and all(extent == 1 for extent in counted)


@lowers("index_put")
def index_put(
    b: KernelBuilder,
    input: Tensor,
    indices: Sequence[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
) -> Tensor:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if not _only_selects(given, values.shape, input.rank):
        picked, mode = AdvancedIndex(input, indices), _MODES["sum" if accumulate else None]
        require_fit(b, values.shape, picked.shape)
        leading = [0] * values.rank
        return b.scatter(
            mode,
            _widened(input, mode),
            picked.shape,
            lambda *i: (picked.at(*i), values.broadcast(*leading, *i)),
        )
    ((axis, mask),) = given.items()
    require_fit(b, mask.shape, input.shape[axis : axis + mask.rank])

    def element(*i: Expr) -> Scalar:
        value = values.broadcast(*[0] * values.rank, *i).to(input.dtype)
        selected = mask[i[axis : axis + mask.rank]]
        return selected.select(input[i] + value if accumulate else value, input[i])

    return b.define(element)
