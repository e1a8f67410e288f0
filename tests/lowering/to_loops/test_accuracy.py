"""Sums, variances and integer division, where the plain formula would go wrong."""

import pytest
import torch
from operator_cases.inputs import INTEGERS
from support import HALVES, assert_matches, check

import stepwell


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("length", [100, 4000, 1_000_000])
def test_sums_are_as_accurate_as_pytorchs(dtype, length):
    """Equal terms are the hard case, since their roundings all go one way."""
    x = torch.full((length, 9), 0.1, dtype=dtype)
    exact, rounding = float(x[0, 0]) * length, torch.finfo(dtype).eps

    def sums(x, rows):
        return x.sum(0), rows.sum(1), x[:, :2].sum() / 2, x.mean(0) * length

    inputs = x, x.t().contiguous()
    for ours, theirs in zip(stepwell.compile(sums, inputs)(*inputs), sums(*inputs), strict=True):
        our, their = ((total.double() / exact - 1).abs().max() for total in (ours, theirs))
        assert our <= max(their, 2 * rounding)


def test_a_long_product_is_made_of_partial_sums():
    a, b = torch.rand(32, 3000), torch.rand(3000, 32)
    exact = a.double() @ b.double()
    assert (stepwell.compile(torch.mm, (a, b))(a, b) / exact - 1).square().mean().sqrt() < 4e-7


def test_an_infinity_in_a_compensated_sum():
    x = torch.ones(3, 5000, dtype=torch.float64)
    x[0, 7], x[1, 7], x[1, 4000] = torch.inf, torch.inf, -torch.inf
    check(lambda x: (x.sum(1), x.t().contiguous().sum(0)), x)


@pytest.mark.parametrize("dtype", HALVES)
def test_half_types_accumulate_in_float32(dtype):
    def sums(x):
        index = torch.zeros(5000, dtype=torch.long)
        pooled = torch.nn.functional.avg_pool1d(x[None], 5000)[0] * 5000
        return x.sum(), x @ x, x.cumsum(0)[-1], x[:1].index_add(0, index, x) - x[0], pooled

    x = torch.ones(5000, dtype=dtype)
    for total in stepwell.compile(sums, x)(x):
        assert float(total) == pytest.approx(5000, rel=torch.finfo(dtype).eps)


def test_a_large_mean_does_not_cancel_the_variance():
    def spreads(x):
        return x.var(1), x.std()

    x = torch.randn(4, 30) + 1e6
    exact = [spread.float() for spread in spreads(x.double())]
    torch.testing.assert_close(stepwell.compile(spreads, x)(x), exact)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize(
    "divide",
    [torch.floor_divide, torch.remainder, torch.fmod, lambda x, y: x.div(y, rounding_mode="trunc")],
)
def test_integer_division_by_zero_is_an_input_error(dtype, divide):
    x, y = torch.arange(19, dtype=dtype), torch.full((19,), 3, dtype=dtype)
    compiled = stepwell.compile(lambda x, y: divide(x, y), (x, y))
    with pytest.raises(
        stepwell.InputError, match=r"test_accuracy.py:\d+ divides an integer by zero"
    ):
        compiled(x, y.index_fill(0, torch.tensor(18), 0))
    assert_matches(compiled, divide, x, y)


def test_the_least_integer_over_minus_one_wraps_round():
    x, y = torch.tensor([-(2**63), 7]), torch.tensor([-1, -1])
    quotient, rest = stepwell.compile(lambda x, y: (x // y, x % y), (x, y))(x, y)
    assert (quotient.tolist(), rest.tolist()) == ([-(2**63), -7], [0, 0])
