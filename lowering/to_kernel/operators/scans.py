"""Running sums, products and extremes."""

from ....dialects.index import Expr
from ....dialects.kernel import Combiner, ScanMode
from ....dialects.tensor import DType
from ..builder import KernelBuilder, Tensor
from ..scalar import Scalar
from .table import lowers
from .views import at_least_1d, moved, reshaped


def as_rows(input: Tensor, dim: int) -> Tensor:
    """`input` with the axis `dim` moved last, where scans and sorts work."""
    return moved(at_least_1d(input), dim, -1)


def from_rows(rows: Tensor, dim: int) -> Tensor:
    """Undoes `as_rows`, for a result of the operator."""
    return reshaped(moved(rows, -1, dim), rows.builder.result.shape)


def _running(mode: ScanMode, rows: Tensor) -> Tensor:
    b, dtype = rows.builder, rows.builder.result.dtype
    wide = DType.f64 if dtype.is_float else DType.i64
    return b.scan(mode, rows.shape, lambda *i: rows[i].to(dtype), wide)


def _cumulative(name: str, mode: ScanMode) -> None:
    @lowers(name)
    def build(b: KernelBuilder, input: Tensor, dim: int) -> Tensor:
        return from_rows(_running(mode, as_rows(input, dim)), dim)


def _cumulative_extreme(combiner: Combiner) -> None:
    @lowers(f"cum{combiner}")
    def build(b: KernelBuilder, input: Tensor, dim: int) -> list[Tensor]:
        rows = as_rows(input, dim)
        best = _running(combiner, rows)

        def candidate(*i: Expr) -> Scalar:  # of several that are equal, or NaN, the last counts
            return (best[i].equals(rows[i]) | rows[i].is_nan).select(b.integer(i[-1]), 0)

        return [from_rows(x, dim) for x in (best, b.scan("max", rows.shape, candidate, DType.i64))]


_cumulative("cumsum", "sum")
_cumulative("cumprod", "prod")
_cumulative("logcumsumexp", "logsumexp")
_cumulative_extreme("max")
_cumulative_extreme("min")
