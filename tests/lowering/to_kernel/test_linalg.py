"""Factorisations and linear systems, at sizes on both sides of a panel and a tile."""

import pytest
import torch
from support import NAN, assert_matches, check, in_sweep
from torch import linalg

import stepwell
from stepwell.errors import InputError

SIZES = (1, 1), (2, 5), (7, 1), (16, 16), (32, 33), (33, 7), (71, 64), (150, 70)


def r(*shape):
    return torch.randn(shape, dtype=torch.float64)


def identity(a):
    return torch.ones(a.shape[-1]).diag()


def systems(a, y):
    spoilt = a @ a.mT + identity(a) + torch.full_like(a, NAN).triu(1)
    return linalg.solve(a, y), linalg.cholesky(spoilt), linalg.lu_factor(y)


def variations(a, y):
    factors, near_identity = linalg.lu_factor(a), a / a.shape[-1] + identity(a) * 3
    return [
        linalg.inv(a),
        linalg.solve(a, y.mT, left=False),
        linalg.cholesky(a @ a.mT + identity(a), upper=True),
        *(linalg.lu_solve(*factors, y, adjoint=x) for x in (False, True)),
        *(linalg.lu_solve(*factors, y.mT, left=False, adjoint=x) for x in (False, True)),
        linalg.solve_triangular(near_identity, y, upper=False),
        linalg.solve_triangular(near_identity, y.mT, upper=True, left=False, unitriangular=True),
    ]


@pytest.mark.parametrize("model", [systems, in_sweep(variations)])
@pytest.mark.parametrize("target", [None, in_sweep("x86-64-v2")])
def test_dynamic_sizes(model, target):
    sizes = [{1: "n", 2: "n"}, {1: "n", 2: "m"}]
    compiled = stepwell.compile(
        model, (r(2, 5, 5), r(2, 5, 3)), None, sizes, target=target, threads=3
    )
    for n, m in SIZES:
        assert_matches(compiled, model, r(2, n, n), r(2, n, m))


@pytest.mark.sweep
@pytest.mark.parametrize("model", [systems, variations])
@pytest.mark.parametrize(("n", "m"), [(1, 1), (7, 3), (33, 32), (0, 2), (3, 0)])
def test_constant_sizes_and_the_reference_evaluator(model, n, m):
    a, y = r(n, n), r(3, n, m)
    assert check(model, a, y).verify(a, y)


def test_a_singular_matrix_is_refused():
    a, y = r(40, 40), r(40)
    compiled = check(lambda a, y: linalg.solve(a, y), a, y)
    a[:, 35] = 0
    with pytest.raises(InputError):
        compiled(a, y)


@pytest.mark.sweep
def test_threads_change_no_bit():
    a, y = r(600, 600), r(600, 500)
    one, three = (stepwell.compile(systems, (a, y), threads=n)(a, y) for n in (1, 3))
    torch.testing.assert_close(one, three, rtol=0, atol=0)
