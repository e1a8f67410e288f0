import random

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches, check
from torch import nn

r = torch.randn


@pytest.mark.parametrize("seed", range(24))
def test_a_random_convolution(seed):
    rng, rank, transposed = random.Random(seed), seed % 3 + 1, seed % 2

    def each(*choices):
        return tuple(rng.choice(choices) for _ in range(rank))

    groups, stride, dilation = rng.choice([1, 1, 2, 3]), each(1, 2, 3), each(1, 1, 2)
    options = {"stride": stride, "dilation": dilation, "padding": each(0, 1, 2), "groups": groups}
    if transposed:
        options["output_padding"] = tuple(map(rng.randrange, map(max, stride, dilation)))
    channels = (groups * rng.choice([1, 2, 9]) for _ in "io")
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
    layer = kind(*channels, each(1, 2, 3), bias=rng.random() < 0.7, **options)
    check(layer, r(*rng.choice([[], [1], [2]]), layer.in_channels, *each(5, 6, 9)))


def test_dynamic_batch_and_image():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, 2, 1),
        nn.Conv2d(4, 4, 3, padding="same", groups=4),
        nn.ConvTranspose2d(4, 2, 4, 2, 1),
    )
    compiled = check(model, r(2, 3, 9, 12), dynamic_shapes=[{0: "batch", 2: "h", 3: "w"}])
    for shape in ((1, 3, 5, 40), (3, 3, 18, 7)):
        assert_matches(compiled, model, r(shape))


def test_weights_that_are_inputs_and_integers():
    def both(x, w, b):
        return F.conv2d(x, w, b, [2], [1]), F.conv1d(
            (x[0] * 3).long(), (w[:, :1, 0] * 3).long(), groups=5
        )

    check(both, r(2, 3, 5, 5), r(10, 3, 2, 2), r(10))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_padding_that_fills_whole_registers(dtype, target):
    def padded(x):
        sides = [(left, right) for left in (0, 2, 6, 9) for right in (2, 7)]
        return [F.pad(x, (*side, 1, 0)) for side in sides]

    check(padded, r(2, 1, dtype=dtype), target=target)
