"""Running sums, products and extremes."""

from ....dialects.index import Expr
from ....dialects.kernel import Combiner, ScanMode
from ....dialects.tensor import DType
from ..builder import KernelBuilder, Tensor
from ..scalar import Scalar
from .table import lowers
from .views import at_least_1d, moved, reshaped


def as_rows(input: Tensor, dim: int) -> Tensor:
    """`input` with the axis `dim` moved last, where sorts work."""
    return moved(at_least_1d(input), dim, -1)


def from_rows(rows: Tensor, dim: int) -> Tensor:
    """Undoes `as_rows`, for a result of the operator."""
    return reshaped(moved(rows, -1, dim), rows.builder.result.shape)


def _running(mode: ScanMode, input: Tensor, dim: int) -> Tensor:
    b, dtype = input.builder, input.builder.result.dtype
    wide = dtype.computed if dtype.is_float else DType.i64
    return b.scan(mode, input.shape, lambda *i: input[i].to(dtype), wide, dim)


def _as_result(scanned: Tensor) -> Tensor:
    """Undoes `at_least_1d`."""
    return scanned if scanned.builder.result.rank else reshaped(scanned, [])


def _cumulative(name: str, mode: ScanMode) -> None:
    @lowers(name)
    def build(b: KernelBuilder, input: Tensor, dim: int) -> Tensor:
        return _as_result(_running(mode, at_least_1d(input), dim))


def _cumulative_extreme(combiner: Combiner) -> None:
    @lowers(f"cum{combiner}")
    def build(b: KernelBuilder, input: Tensor, dim: int) -> list[Tensor]:
        x = at_least_1d(input)
        best = _running(combiner, x, dim)

        def candidate(*i: Expr) -> Scalar:  # of several that are equal, or NaN, the last counts
            return (best[i].equals(x[i]) | x[i].is_nan).select(b.integer(i[dim]), 0)

        return [_as_result(best), _as_result(b.scan("max", x.shape, candidate, DType.i64, dim))]


_cumulative("cumsum", "sum")
_cumulative("cumprod", "prod")
_cumulative("logcumsumexp", "logsumexp")
_cumulative_extreme("max")
_cumulative_extreme("min")
