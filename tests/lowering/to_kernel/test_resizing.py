"""A nearest resize picks the pixels that PyTorch picks, whichever of its kernels runs."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches, check

MODES = "nearest", "nearest-exact"


def numbered(*shape, dtype=torch.float32):
    return torch.randperm(torch.Size(shape).numel()).view(shape).to(dtype)


def test_a_small_picture_whose_sides_stay_or_double():
    def resize(x):
        return [F.interpolate(x, scale_factor=(1.15, 2.1), mode=mode) for mode in MODES]

    assert check(resize, x := numbered(1, 2, 5, 7)).verify(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_any_size_on_both_sides_of_small(dtype):
    def resize(x, like):
        options = {"scale_factor": (2.1, 1.1)}, {"size": like.shape}
        return [F.interpolate(x, mode=mode, **option) for mode in MODES for option in options]

    shapes = [{2: "height", 3: "width"}, {0: "rows", 1: "columns"}]
    example = numbered(1, 2, 5, 7, dtype=dtype), torch.empty(4, 9)
    compiled = check(resize, *example, dynamic_shapes=shapes)
    for n in range(2, 140):
        x = numbered(1, 2, n % 11 + 2, n, dtype=dtype)
        for like in (torch.empty(n + 1, 141 - n), torch.empty(41, 2 + n * 7 % 90)):
            assert_matches(compiled, resize, x, like)


@pytest.mark.parametrize("shape", [(5, 70, 4), (5, 70, 3), (5, 3, 7, 4), (7, 4)])
def test_a_picture_whose_channels_lie_last(shape):
    def resize(x):
        return [F.interpolate(y, scale_factor=2.15) for y in (x.movedim(-1, 1), x)]

    compiled = check(resize, x := numbered(2, *shape), dynamic_shapes=[{0: "batch"}])
    assert compiled.verify(x)
