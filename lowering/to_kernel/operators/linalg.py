"""Factorisations and triangular systems, by Gaussian elimination in float64.

The frontend writes determinants in terms of these.
"""

from xdsl.dialects import math as ops

from ....dialects.index import Expr, Shape, at_most, minimum, product, unbroadcast
from ....dialects.tensor import DType, shape_of
from ..builder import Formula, KernelBuilder, Tensor
from ..scalar import Scalar
from .reductions import Rows
from .table import lowers
from .views import moved, reshaped

F64, I32, I64 = DType.f64, DType.i32, DType.i64


def _read(matrices: Tensor, *i: Expr) -> Scalar:
    """An element of matrices that are broadcast to the batch in `i`, or 0 outside them."""
    b, batch = matrices.builder, unbroadcast(i[:-2], matrices.shape[:-2])
    if matrices.shape[-1] * matrices.shape[-2] == 0:
        return b.scalar(0, F64)
    return b.load(matrices, [*batch, *i[-2:]], padded=True).to(F64)


def _order(pivots: Tensor, rows: Expr, undone: bool = False) -> Tensor:
    """The source of each row after LAPACK's exchanges, or after they have been undone."""
    b, steps = pivots.builder, pivots.shape[-1]

    def exchange(round: Expr, order: Tensor) -> list[Tensor]:
        k = steps - 1 - round if undone else round

        def element(*i: Expr) -> Scalar:
            *n, row = i
            at, other = b.integer(row).to(I32), pivots[*n, k].to(I32) - 1
            value = at.equals(other).select(order[*n, k], order[i])
            return at.equals(b.integer(k)).select(order[*n, b.position(other, rows)], value)

        return [b.map(order.shape, element, I32)]

    b.check(pivots, 1, rows + 1, "a pivot")
    unchanged = b.map([*pivots.shape[:-1], rows], lambda *i: b.integer(i[-1]), I32)
    return unchanged if steps == 0 else b.repeat(steps, [unchanged], exchange)[0]


def _side_by_side(a: Tensor, y: Tensor, unitriangular: bool = False) -> Formula:
    """The formula for the augmented matrix of the system a @ x = y."""
    b, count = a.builder, a.shape[-1]

    def element(*i: Expr) -> Scalar:
        *n, row, column = i
        left, right = _read(a, *i), _read(y, *n, row, column - count)
        if unitriangular:
            left = b.integer(column - row).select(left, 1)
        return (b.integer(column - count) < 0).select(left, right)

    return element


def _substituted(b: KernelBuilder, augmented: Formula, shape: Shape, upper: bool) -> Tensor:
    """The solutions, of this shape, of triangular systems."""
    *batch, rows, columns = shape
    both = b.eliminate("upper" if upper else "lower", (*batch, rows, rows + columns), augmented)
    return b.map(shape, lambda *i: both[*i[:-1], rows + i[-1]], F64)


def _solved(a: Tensor, y: Tensor, upper: bool, unitriangular: bool) -> Tensor:
    """The x for which a @ x = y, where only one triangle of `a` counts."""
    return _substituted(a.builder, _side_by_side(a, y, unitriangular), y.shape, upper)


def _broadcast(b: KernelBuilder, B: Tensor, transposed: bool) -> Tensor:
    return _transposed(b.map(b.result.shape, B.broadcast, B.dtype), transposed)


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

    if A.shape[-1] * A.shape[-2] == 0:
        return [A, b.fill(diagonal, 0, I64), b.fill(batch, 0, I64)]
    both = b.eliminate("pivoted", (*batch, rows + 1, columns), lambda *i: _read(A, *i))
    lu = b.map(A.shape, lambda *i: both[i], F64)
    pivots = b.map(diagonal, lambda *i: both[*i[:-1], rows, i[-1]] + 1, I32)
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

    order = _order(LU_pivots, rows) if unpack_pivots else b.fill(LU_data.shape[:-1], 0, I32)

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
    if input.shape[-1] == 0:
        return [input, b.fill(input.shape[:-2], 0, I64)]
    a = b.eliminate("symmetric", input.shape, _transposed(input, not upper).broadcast)
    roots = b.map(a.shape[:-1], lambda *i: a[*i, i[-1]].apply(ops.SqrtOp), F64)

    def element(*i: Expr) -> Scalar:
        """Above the diagonal, `a` has the factor times its roots, and below it, over them."""
        *n, row, column = i
        root = roots[*n, row if upper else column]
        inside = b.integer(column - row if upper else row - column)
        return (inside < 0).select(0, inside.select(a[i] / root if upper else a[i] * root, root))

    return [
        b.map(a.shape, element, F64),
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
    y = _broadcast(b, B, not left)
    x = _solved(_transposed(input, not left), y, upper == left, unitriangular)
    return _transposed(x, not left)


@lowers("linalg_lu_solve")
def lu_solve(
    b: KernelBuilder,
    LU: Tensor,
    pivots: Tensor,
    B: Tensor,
    left: bool = True,
    adjoint: bool = False,
) -> Tensor:
    y, is_transposed = _broadcast(b, B, not left), adjoint == left
    a, rows = _transposed(LU, is_transposed), LU.shape[-1]
    order = _order(pivots, rows, undone=is_transposed)

    def permuted(x: Tensor) -> Tensor:
        def element(*i: Expr) -> Scalar:
            return x[*i[:-2], b.position(order.broadcast(*i[:-1]), rows), i[-1]]

        return b.map(x.shape, element, x.dtype)

    half = _solved(a, y if is_transposed else permuted(y), False, unitriangular=not is_transposed)
    x = _solved(a, half, True, unitriangular=is_transposed)
    return _transposed(permuted(x) if is_transposed else x, not left)


def _solved_by_pivoting(a: Tensor, y: Tensor, check_errors: bool) -> list[Tensor]:
    """The x for which a @ x = y, and LAPACK's `info`."""
    b, (*batch, rows, columns), own = a.builder, y.shape, a.shape[:-2]
    reduced = b.eliminate("pivoted", (*batch, rows + 1, rows + columns), _side_by_side(a, y))
    if rows == 0 or not at_most(1, product(batch)):  # then `reduced` may lack a's pivots
        info = lu_factor(b, a, check_errors)[2]
    else:
        first = [0] * (len(batch) - len(own))
        info = _first_failure(
            b, (*own, rows), lambda *i: reduced[*first, *i, i[-1]].equals(0), check_errors
        )
    return [_substituted(b, lambda *i: reduced[i], y.shape, upper=True), info]


@lowers("_linalg_solve_ex")
def solve(
    b: KernelBuilder, A: Tensor, B: Tensor, left: bool = True, check_errors: bool = False
) -> list[Tensor]:
    shape, is_vector = b.result.shape, b.result.rank < max(A.rank, B.rank, 2)
    y = b.map(shape, B.broadcast, B.dtype)
    y = reshaped(y, [*shape, 1]) if is_vector else y
    x, info = _solved_by_pivoting(_transposed(A, not left), _transposed(y, not left), check_errors)
    return [reshaped(_transposed(x, not left), shape), *lu_factor(b, A)[:2], info]


@lowers("linalg_inv_ex")
def inverse(b: KernelBuilder, A: Tensor, check_errors: bool = False) -> list[Tensor]:
    identity = b.define(lambda *i: b.integer(i[-1] - i[-2]).equals(0))
    return _solved_by_pivoting(A, identity, check_errors)


def _transposed(matrices: Tensor, wanted: bool) -> Tensor:
    return moved(matrices, -1, -2) if wanted else matrices
