"""Sorts at every length, with PyTorch's order among equal values."""

import pytest
import torch
from support import assert_matches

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
