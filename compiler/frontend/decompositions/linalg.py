"""Determinants and the older forms of linear systems, from factorisations in float64."""

import torch
from torch import Tensor

from .table import aten, decomposes

_solve_triangular = torch.linalg.solve_triangular


def _like(result: Tensor, input: Tensor) -> Tensor:
    """`result` in the input's dtype and column-major like LAPACK's, as a later view may need."""
    return result.to(input.dtype).mT.contiguous().mT


def _identity(matrices: Tensor) -> Tensor:
    return torch.eye(matrices.shape[-1], dtype=torch.float64).expand(matrices.shape)


def _diagonal(matrices: Tensor) -> tuple[Tensor, ...]:
    """The LU factorisation: U's diagonal, the permutation's sign, the factors and the pivots."""
    lu, pivots, _ = torch.linalg.lu_factor_ex(matrices.double())
    exchanges = (pivots != torch.arange(1, pivots.shape[-1] + 1)).sum(-1)
    return lu.diagonal(0, -2, -1), 1 - 2 * (exchanges % 2), _like(lu, matrices), pivots


@decomposes("_linalg_det.default")
def det(A: Tensor) -> tuple[Tensor, ...]:
    diagonal, sign, *factorisation = _diagonal(A)
    return (diagonal.prod(-1) * sign).to(A.dtype), *factorisation


@decomposes("_linalg_slogdet.default")
def slogdet(A: Tensor) -> tuple[Tensor, ...]:
    diagonal, sign, *factorisation = _diagonal(A)
    parts = diagonal.sign().prod(-1) * sign, diagonal.abs().log().sum(-1)
    return *(part.to(A.dtype) for part in parts), *factorisation


@decomposes("linalg_lu.default")
def lu(A: Tensor, pivot: bool = True) -> tuple[Tensor, ...]:
    return tuple(torch.lu_unpack(*torch.linalg.lu_factor_ex(A, pivot=pivot)[:2]))


@decomposes("triangular_solve.default")
def triangular_solve(
    B: Tensor, A: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    x = _solve_triangular(
        A.mT if transpose else A, B, upper=upper != transpose, unitriangular=unitriangular
    )
    return x, _like(A.expand(*x.shape[:-2], *A.shape[-2:]).clone(), A)


@decomposes("cholesky.default")
def cholesky(input: Tensor, upper: bool = False) -> Tensor:
    factor, info = torch.linalg.cholesky_ex(input, upper=upper)
    aten._assert_async.msg((info == 0).all(), "the matrix is not positive definite")
    return factor


@decomposes("cholesky_solve.default")
def cholesky_solve(input: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.double().mT if upper else factor.double()
    half = _solve_triangular(lower, input.double(), upper=False)
    return _like(_solve_triangular(lower.mT, half, upper=True), input)


@decomposes("cholesky_inverse.default")
def cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    return _like(cholesky_solve(_identity(input), input, upper), input)
