"""Factorisations and triangular systems, in float64, one column per iteration.

The frontend writes determinants, inverses and general systems in terms of these.
"""

from xdsl.dialects import math as ops

from ....dialects.index import Expr, Shape, minimum
from ....dialects.tensor import DType, shape_of
from ..builder import Formula, KernelBuilder, Tensor
from ..scalar import Scalar
from .reductions import Rows
from .table import lowers
from .views import moved

F64, I64 = DType.f64, DType.i64


def _exchanged(b: KernelBuilder, row: Expr, k: Expr, other: Scalar) -> Scalar:
    """The source row of `row`, when the rows `k` and `other` are swapped."""
    at = b.integer(row)
    return at.equals(b.integer(k)).select(other, at.equals(other).select(b.integer(k), at))


def _first_failure(b: KernelBuilder, diagonal: Shape, fails: Formula, is_error: bool) -> Tensor:
    """LAPACK's `info`: the first column that fails, counted from 1, or else 0."""
    if is_error:
        b.ensure(diagonal, lambda *i: ~fails(*i), "got a matrix that it cannot factorise")
    first = Rows(b, diagonal, [len(diagonal) - 1]).first_where(fails)
    return b.map(
        diagonal[:-1],
        lambda *i: (first[*i, 0] < b.integer(diagonal[-1])).select(first[*i, 0] + 1, 0),
        I64,
    )


@lowers("linalg_lu_factor_ex")
def lu_factor(b: KernelBuilder, A: Tensor, check_errors: bool = False) -> list[Tensor]:
    *batch, rows, columns = A.shape
    diagonal = *batch, minimum(rows, columns)

    def eliminate(k: Expr, a: Tensor, pivots: Tensor) -> list[Tensor]:
        sizes = b.map(
            [*batch, rows], lambda *i: (b.integer(i[-1] - k) < 0).select(-1, abs(a[*i, k])), F64
        )
        _, best = Rows.of(sizes, -1).extreme_and_position("max", sizes)

        def element(*i: Expr) -> Scalar:
            *n, row, column = i
            source, top = (b.position(_exchanged(b, x, k, best[*n, 0]), rows) for x in (row, k))
            value, lead = a[*n, source, column], a[*n, top, k]
            factor = a[*n, source, k] / lead.select(lead, 1)
            updated = b.integer(column - k).select(value - factor * a[*n, top, column], factor)
            return ((b.integer(row - k) > 0) & (b.integer(column - k) >= 0)).select(updated, value)

        noted = b.scatter("distinct", pivots, tuple(batch), lambda *n: ([*n, k], best[*n, 0] + 1))
        return [b.map(A.shape, element, F64), noted]

    if A.shape[-1] * A.shape[-2] == 0:
        return [A, b.fill(diagonal, 0, I64), b.fill(batch, 0, I64)]
    lu, pivots = b.repeat(diagonal[-1], [A.copy(F64), b.fill(diagonal, 0, I64)], eliminate)
    return [
        lu,
        pivots,
        _first_failure(b, diagonal, lambda *i: lu[*i, i[-1]].equals(0), check_errors),
    ]


@lowers("lu_unpack")
def lu_unpack(
    b: KernelBuilder,
    LU_data: Tensor,
    LU_pivots: Tensor,
    unpack_data: bool = True,
    unpack_pivots: bool = True,
) -> list[Tensor]:
    """Unpack P, L and U. A result that is not asked for has an empty type."""
    p, lower, upper = map(shape_of, b.origin.results)
    rows, dtype = LU_data.shape[-2], b.result.dtype

    def exchange(k: Expr, order: Tensor) -> list[Tensor]:
        def element(*i: Expr) -> Scalar:
            other = LU_pivots[*i[:-1], k].to(I64) - 1
            return order[*i[:-1], b.position(_exchanged(b, i[-1], k, other), rows)]

        return [b.map(order.shape, element, I64)]

    order = b.map(LU_data.shape[:-1], lambda *i: b.integer(i[-1]), I64)
    if unpack_pivots:
        b.check(LU_pivots, 1, rows + 1, "a pivot")
        (order,) = b.repeat(LU_pivots.shape[-1], [order], exchange)

    def depth(*i: Expr) -> Scalar:
        return b.integer(i[-2] - i[-1])

    return [
        b.map(p, lambda *i: order[*i[:-2], i[-1]].equals(b.integer(i[-2])), dtype),
        b.map(lower, lambda *i: (depth(*i) > 0).select(LU_data[i], depth(*i).equals(0)), dtype),
        b.map(upper, lambda *i: (depth(*i) > 0).select(0, LU_data[i]), dtype),
    ]


@lowers("linalg_cholesky_ex")
def cholesky(
    b: KernelBuilder, input: Tensor, upper: bool = False, check_errors: bool = False
) -> list[Tensor]:
    def eliminate(k: Expr, a: Tensor) -> list[Tensor]:
        def element(*i: Expr) -> Scalar:
            *n, row, column = i
            lead, below = a[*n, k, k], a[*n, row, k]
            finished, later = below / lead.apply(ops.SqrtOp), a[i] - below * a[*n, column, k] / lead
            return (b.integer(column - k) < 0).select(
                a[i], b.integer(column - k).select(later, finished)
            )

        return [b.map(a.shape, element, F64)]

    if input.shape[-1] == 0:
        return [input, b.fill(input.shape[:-2], 0, I64)]
    (a,) = b.repeat(input.shape[-1], [_transposed(input, upper).copy(F64)], eliminate)
    lower = b.map(a.shape, lambda *i: (b.integer(i[-2] - i[-1]) < 0).select(0, a[i]), F64)
    return [
        _transposed(lower, upper),
        _first_failure(b, a.shape[:-1], lambda *i: ~(a[*i, i[-1]] > 0), check_errors),
    ]


@lowers("linalg_solve_triangular")
def solve_triangular(
    b: KernelBuilder,
    input: Tensor,
    B: Tensor,
    upper: bool,
    left: bool = True,
    unitriangular: bool = False,
) -> Tensor:
    # x @ a = y is a.T @ x.T = y.T
    a, y = (
        _transposed(input, not left),
        _transposed(b.map(b.result.shape, B.broadcast, F64), not left),
    )
    count, goes_up = a.shape[-1], upper == left

    def substitute(round: Expr, x: Tensor) -> list[Tensor]:
        k = count - 1 - round if goes_up else round

        def element(*i: Expr) -> Scalar:
            *n, row, column = i
            solved = x[*n, k, column] / (1 if unitriangular else a.broadcast(*n, k, k))
            ahead = b.integer(k - row if goes_up else row - k)
            return (ahead < 0).select(
                x[i], ahead.select(x[i] - solved * a.broadcast(*n, row, k), solved)
            )

        return [b.map(x.shape, element, F64)]

    return _transposed(b.repeat(count, [y], substitute)[0], not left)


def _transposed(matrices: Tensor, wanted: bool) -> Tensor:
    return moved(matrices, -1, -2) if wanted else matrices
