"""Layouts, padding, concatenation and bands: what is stored between a network's layers."""

import re

import torch
import torch.nn.functional as F
from support import (
    Model,
    assert_close_overall,
    assert_matches,
    check,
    count_kernels,
    randomised,
    remarks_of,
)
from torch import nn
from verdicts import small_cache

import stepwell

r = torch.randn


def test_nothing_is_transposed_or_padded_between_convolutions():
    model = Model(
        lambda m, x: m.head(m.pool(m.each(F.pad(m.stem(x).relu(), (0, 1, 0, 1))))),
        stem=nn.Conv2d(3, 16, 3),
        each=nn.Conv2d(16, 16, 3, stride=2, groups=16),
        pool=nn.MaxPool2d(3, 1, 1),
        head=nn.Conv2d(16, 5, 5, padding=2),
    )
    assert count_kernels(check(randomised(model), r(1, 3, 14, 12))) == 4


def test_tokens_go_through_a_convolution_without_a_copy():
    def mix(m, tokens):
        image = m.widen(tokens).mT.unflatten(2, (4, 5))
        return m.narrow(F.gelu(m.each(image).flatten(2).mT))

    each = nn.Conv2d(16, 16, 3, padding=1, groups=16)
    model = Model(mix, widen=nn.Linear(8, 16), each=each, narrow=nn.Linear(16, 8))
    compiled = check(randomised(model), r(2, 20, 8))
    assert count_kernels(compiled) == 3
    assert "(%i0 < 2, %i1 < 4, %i2 < 5, %i3 < 16)" in compiled.stages["fuse-epilogues"]


def test_a_group_norm_of_an_image_far_from_zero():
    model = randomised(nn.Sequential(nn.Conv2d(8, 12, 1), nn.GroupNorm(3, 12)))
    model[0].bias.data += 100
    compiled = stepwell.compile(model, (x := r(2, 8, 20, 30),))
    assert_close_overall(compiled(x), model.double()(x.double()).float())


def test_a_skip_connection_is_written_in_place():
    def unet(m, x):
        skipped = m.down(x).relu()
        return m.head(torch.cat([m.up(F.avg_pool2d(skipped, 2)), skipped], 1))

    model = Model(
        unet,
        down=nn.Conv2d(3, 19, 1),
        up=nn.ConvTranspose2d(19, 16, 2, stride=2),
        head=nn.Conv2d(35, 4, 1),
    )
    plan = check(randomised(model), r(2, 3, 8, 6)).stages["plan-memory"]
    assert re.findall(r"kernel\.(map|scatter)", plan) == ["map", "scatter", "map", "scatter", "map"]
    assert plan.count("kernel.contract") == 3


def test_bands_match_eager_for_any_batch_and_any_number_of_threads(target):
    model = nn.Sequential(
        nn.Conv2d(3, 24, 3, padding=1),
        nn.ReLU6(),
        nn.Conv2d(24, 24, 5, stride=2, padding=2, groups=24),
        nn.Conv2d(24, 40, 1),
        nn.MaxPool2d(3, 1, 1),
    )
    x, options = r(2, 3, 45, 37), {"dynamic_shapes": [{0: "batch"}], "target": target}
    with small_cache(target, 48 << 10):
        compiled = check(randomised(model), x, threads=3, **options)
    assert re.search(r"%sample < batch, %band < \d+, %piece", compiled.stages["fuse-bands"])
    assert_matches(compiled, model, r(1, 3, 45, 37))
    if target == "x86-64-v3":
        with small_cache(target, 48 << 10):
            whole = stepwell.compile(model, (x,), threads=1, disable=["fuse-bands"], **options)
        assert torch.equal(compiled(x), whole(x))


def test_wide_layers_on_images_of_any_size():
    model = nn.Sequential(
        nn.Conv2d(33, 48, 3, padding=1),
        nn.Conv2d(48, 48, 3, padding=1, groups=48),
        nn.Conv2d(48, 20, 3, stride=2, padding=1),
        nn.ConvTranspose2d(20, 16, 4, 2, 1),
    )
    shapes = [{0: "batch", 2: "h", 3: "w"}]
    compiled = stepwell.compile(randomised(model), (r(2, 33, 9, 12),), dynamic_shapes=shapes)
    assert remarks_of(compiled, "use-winograd", True)
    for x in (r(1, 33, 3, 4), r(3, 33, 38, 21)):
        assert_close_overall(compiled(x), model(x))


def test_other_dtypes_and_filters_that_are_inputs():
    def layers(x, wide, blur):
        x = F.conv2d(x, wide, padding=1)
        return F.conv2d(x, blur.expand(17, 1, 3, 3), padding=1, groups=17)

    def each_dtype(*inputs):
        return [layers(*(x.to(dtype) for x in inputs)) for dtype in (torch.double, torch.bfloat16)]

    compiled = check(each_dtype, r(1, 9, 6, 11), r(17, 9, 3, 3), r(3, 3))
    assert compiled.stages["lower-to-loops"].count("func.func private @depthwise") == 2


def test_a_batch_that_is_chosen_by_data():
    def chosen(m, x, keep):
        x = m.first(x[keep])
        return m.last(torch.cat([x, m.each(x)], 1))

    model = Model(
        chosen,
        first=nn.Conv2d(8, 8, 3, padding=1),
        each=nn.Conv2d(8, 8, 3, padding=1, groups=8),
        last=nn.Conv2d(16, 3, 1),
    )
    compiled = check(randomised(model), r(3, 8, 4, 5), torch.tensor([True, False, True]))
    assert_matches(compiled, model, r(3, 8, 4, 5), torch.zeros(3, dtype=torch.bool))
