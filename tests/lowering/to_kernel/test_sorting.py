"""Sorts at every length, with PyTorch's order among equal values."""

import pytest
import torch
from support import INF, NAN, assert_matches, in_sweep

import stepwell


def rows(length):
    """Random ones with few and with many ties, and those on which quicksort's pivots are bad."""
    ramp = torch.arange(length)
    shaped = ramp, -ramp, ramp * 0, ramp.minimum(length - ramp), ramp % 2 * ramp
    return torch.stack([*shaped, *(torch.randint(0, top, (length,)) for top in (3, 20, 10**6))])


@pytest.mark.parametrize(
    "model",
    [
        lambda x, k: (x.sort(descending=True), x.sort(stable=True), x[6].repeat(8).sort()),
        lambda x, k: x.topk(k.item()),
        lambda x, k: x.topk(k.item(), largest=False, sorted=False),
        lambda x, k: x.kthvalue(k.item()),
        lambda x, k: x.mode(),
    ],
)
def test_ties_fall_as_in_pytorch(model):
    compiled = stepwell.compile(model, (rows(9), torch.tensor(2)), None, [{1: "n"}, None])
    for length in (2, 3, 4, 5, 16, 17, 18, 63, 64, 129, 1000, 5000):
        for k in {1, 2, length // 64 + 1, length // 2, length}:
            assert_matches(compiled, model, rows(length), torch.tensor(k))


def keys(dtype, *shape):
    """With many ties, and from all of the type's range."""
    spread = torch.empty(shape, dtype=torch.int64).random_(-(2**63), None)
    if dtype.is_floating_point:
        special = torch.tensor([NAN, -NAN, INF, -INF, 0.0, -0.0, 1e-40])[spread % 7]
        spread = torch.randn(shape, dtype=torch.float64).where(spread % 1009 > 0, special)
    return spread.to(dtype).where(torch.rand(shape) < 0.7, spread.flatten()[0].to(dtype))


def by_radix(x):
    return x.sort(stable=True, descending=True), x.median(1), x.nanmedian(1)


@pytest.mark.parametrize(
    "dtype",
    [torch.int64, torch.float32, *map(in_sweep, (torch.float64, torch.uint8, torch.bfloat16))],
)
def test_stable_sorts_and_medians_on_several_threads(dtype):
    compiled = stepwell.compile(by_radix, keys(dtype, 3, 9), None, [{0: "m", 1: "n"}], threads=3)
    for length in (1, 2, 63, 64, 127, 128, 1001, 8192, 40_001):
        for x in (keys(dtype, 1, length), keys(dtype, 5, length), rows(length).to(dtype)):
            torch.testing.assert_close(compiled(x), by_radix(x), rtol=0, atol=0, equal_nan=True)


def test_threads_that_share_a_row_leave_its_ties_as_pytorch_does():
    def model(x):
        return x.argsort()

    compiled = stepwell.compile(model, rows(9)[0], None, [{0: "n"}], threads=3)
    for length in (8192, 32_767, 32_768):
        for row in rows(length):
            assert torch.equal(compiled(row), model(row))
