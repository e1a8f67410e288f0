import random

import pytest
import torch
import torch.nn.functional as F
from support import INF, NAN, Model, assert_matches, check, in_sweep
from torch import nn

from stepwell.lowering.target.cpu import host

r = torch.randn
IS_X86 = host().architecture == "x86_64"


@pytest.mark.parametrize("seed", [*range(12), *map(in_sweep, range(12, 24))])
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


def with_poison(x):
    x = x.clone()
    x[0, 1].view(-1)[3], x[-1, -1].view(-1)[-2] = NAN, INF
    return x


def test_a_transposed_convolution_multiplies_only_its_own_taps():
    layers = [
        nn.ConvTranspose2d(9, 16, 3, 2, 1, output_padding=1),
        nn.ConvTranspose2d(9, 3, (2, 3), (3, 2), (0, 4), dilation=(1, 3), groups=3),
        nn.ConvTranspose2d(9, 9, (1, 4), (1, 2), (0, 1), groups=9),
    ]
    model = Model(lambda m, x: [layer(x) for layer in m.layers], layers=nn.ModuleList(layers))
    assert_matches(check(model, x := r(2, 9, 4, 5)), model, with_poison(x))


@pytest.mark.parametrize("name", [None, "x86-64-v3"])
def test_narrow_groups_share_vectors_but_not_their_nans(name):
    layers = [nn.Conv1d(20, outputs, 3, padding=1, groups=5) for outputs in (10, 20, 40)]
    model = Model(lambda m, x: [layer(x) for layer in m.layers], layers=nn.ModuleList(layers))
    compiled = check(model, x := r(2, 20, 5), target=name if IS_X86 else None)
    assert compiled.stages["select-schedules"].count("schedule depthwise") == 3
    assert_matches(compiled, model, with_poison(x))


def test_few_output_channels_take_their_vectors_along_the_sum():
    model, x = nn.Conv2d(37, 2, 3, padding=1), r(2, 37, 5, 7)
    compiled = check(model, x, dynamic_shapes=[{3: "width"}])
    assert "schedule inner_products" in compiled.stages["select-schedules"]
    assert_matches(compiled, model, with_poison(r(2, 37, 5, 3)))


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


def with_infinities(weight):
    weight = weight.clone()
    weight[0, 0].view(-1)[[0, -1]], weight[1, 0].view(-1)[0] = INF, NAN
    return weight


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_weight_that_is_not_finite_meets_the_padding_only_where_it_does_in_eager(dtype):
    def body(m, x):
        return (
            F.conv2d(x, m.dense, padding=1),
            F.conv2d(F.pad(x, (1, 1, 1, 1)), m.dense),
            F.conv_transpose2d(x, m.dense, stride=2, padding=1),
            F.conv_transpose2d(x, m.even, stride=2),
        )

    shapes = {"dense": (16, 16, 3, 3), "even": (16, 5, 4, 4)}
    model = Model(body, **{key: with_infinities(r(x, dtype=dtype)) for key, x in shapes.items()})
    compiled = check(model, r(2, 16, 6, 7, dtype=dtype), dynamic_shapes=[({0: "batch"},)])
    assert_matches(compiled, model, r(1, 16, 6, 7, dtype=dtype))


def test_a_transposed_convolution_looks_at_the_weights_of_each_call():
    def spread(x, weight):
        return F.conv_transpose2d(x, weight, stride=2, padding=1).relu()

    x, weight = r(2, 9, 5, 6), r(9, 4, 3, 3)
    compiled = check(spread, x, weight)
    assert_matches(compiled, spread, x, with_infinities(weight))
    assert compiled.verify(x, with_infinities(weight))
