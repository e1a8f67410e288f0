import re

import pytest
import torch
import torch.nn.functional as F
from support import (
    INF,
    NAN,
    Model,
    assert_close_overall,
    in_sweep,
    randomised,
    remarks_of,
    stage_file,
)
from torch import nn

import stepwell
from stepwell.lowering.kernel.winograd import choice
from stepwell.lowering.target.cpu import host

r = torch.randn


def error_of(compiled, model, x):
    """Against float64, over the largest output."""
    exact = model.double()(x.double())
    model.float()
    return float((compiled(x) - exact).abs().max().detach() / exact.abs().max().detach())


def test_squares_and_lines_with_odd_sizes_and_a_residual(target):
    model = Model(
        lambda m, x, z: [(m.large(x) + x).relu(), m.line(z)],
        large=nn.Conv2d(37, 37, 3, padding=1),
        line=nn.Conv1d(90, 70, 3),
    )
    inputs = r(2, 37, 22, 27), r(1, 90, 203)
    compiled = stepwell.compile(randomised(model), inputs, target=target)
    assert_close_overall(compiled(*inputs), model(*inputs))
    tiles = [text.split("tiles of ")[1] for text in remarks_of(compiled, "use-winograd", True)]
    assert tiles == ["4 x 4", "4"]


@pytest.mark.parametrize(("tile", "bound"), [(4, 4e-6), (2, 6e-7)])
def test_the_error_is_as_documented(tile, bound, monkeypatch):
    monkeypatch.setattr(choice, "PAIRS", [tile + 2])
    model, x = nn.Conv2d(64, 64, 3, padding=1), r(1, 64, 31, 33)
    compiled = stepwell.compile(model, (x,))
    assert remarks_of(compiled, "use-winograd", True) == [f"computed in tiles of {tile} x {tile}"]
    assert error_of(compiled, model, x) < bound


def assert_each_pixel_is_close(actual, expected):
    """Within 1e-4 of its own largest channel, and the same where that is 0 or not finite."""
    largest = expected.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
    assert torch.equal(actual == 0, expected == 0)
    scale = largest.clamp(min=1e-37)
    torch.testing.assert_close(actual / scale, expected / scale, rtol=0, atol=1e-4, equal_nan=True)


def uneven_inputs(*shape):
    """Each has places that are unlike their neighbours, along the last axis."""
    for value in (0, 1e4, -1e9, 3e37, NAN, INF):
        x = r(shape)
        x[..., 9:14] = value
        yield x
        x = r(shape)
        x[0, 5].view(-1)[::37] = value
        yield x
    for size in (1, 1e-30, 1e30):
        yield r(shape) * size * (torch.rand(shape) < 2e-3)


@pytest.mark.parametrize(
    ("rank", "tile", "name"), [(2, 4, None), (2, 2, None), (1, 4, None), (2, 4, "x86-64-v2")]
)
@torch.no_grad()
def test_a_result_depends_only_on_its_own_window(rank, tile, name, monkeypatch):
    monkeypatch.setattr(choice, "PAIRS", [tile + 2])
    monkeypatch.setattr(choice, "LEAST_GAIN", 0)
    name = name if host().architecture == "x86_64" else None
    layer, shape = (nn.Conv1d, nn.Conv2d)[rank - 1](37, 40, 3, bias=False), (2, 37, 14, 23)
    causal = Model(lambda m, x: m.layer(F.pad(x, (2, 0) * rank)), layer=layer)
    shape = (*shape[:2], *shape[-rank:])
    dynamic = [({rank + 1: "length"},)] if rank == 1 else None
    compiled = stepwell.compile(causal, (r(shape),), dynamic_shapes=dynamic, target=name)
    assert remarks_of(compiled, "use-winograd", True)
    for x in uneven_inputs(*shape):
        assert_each_pixel_is_close(compiled(x), causal(x))


@pytest.mark.parametrize(
    ("window", "dilation", "shape"),
    [
        ((7,), (1,), (61,)),
        ((9, 1), (3, 1), (7, 23)),
        in_sweep((4,), (2,), (61,)),
        in_sweep((11,), (5,), (300,)),
        in_sweep((3, 3), (2, 3), (14, 23)),
    ],
)
@torch.no_grad()
def test_long_and_dilated_windows_keep_to_themselves_too(window, dilation, shape, monkeypatch):
    monkeypatch.setattr(choice, "LEAST_GAIN", 0)
    kind, shape = (nn.Conv1d, nn.Conv2d)[len(window) - 1], (2, 21, *shape)
    model = kind(21, 20, window, padding="same", dilation=dilation, bias=False)
    compiled = stepwell.compile(model, (x := r(shape),))
    assert remarks_of(compiled, "use-winograd", True)
    assert error_of(compiled, model, x) < 2e-6
    for x in uneven_inputs(*shape):
        assert_each_pixel_is_close(compiled(x), model(x))


@torch.no_grad()
def test_a_channel_counts_as_much_as_its_weights():
    """One that is huge, and weighed down, must not hide the filler in the others."""
    model, x = nn.Conv2d(32, 32, 3, padding=1), r(1, 32, 24, 24)
    model.weight[:, 0] *= 1e-7
    model.weight[:, 1] = 0
    x[:, :2] *= 1e7
    x[:, 2:, 10:] = 1e6
    compiled = stepwell.compile(model, (x,))
    assert remarks_of(compiled, "use-winograd", True)
    assert_each_pixel_is_close(compiled(x), model(x))
    x[0, 1, 5, 5] = NAN
    assert compiled.verify(x)


@torch.no_grad()
def test_counts_and_masked_filters_stay_exact():
    def body(m, x, known):
        count = F.conv2d(known, m.ones, padding=1)
        mean = torch.where(count > 0, m.dense(x * known) / count.clamp(min=1e-8), 0)
        return mean, count > 0, count == 9 * 32, m.masked(x), m.soft(x)

    parts = {name: nn.Conv2d(32, 32, 3, padding=1) for name in ("dense", "masked", "soft")}
    parts["masked"].weight[:, :, 2] = 0
    parts["soft"].weight[3, :, 2] *= 1e-9
    model = Model(body, ones=torch.ones(32, 32, 3, 3), **parts)
    x, known = r(1, 32, 24, 24), torch.ones(1, 32, 24, 24)
    x[:, :, 13:], known[..., 13:, :], known[..., 2:9, 7:22] = 1e6, 0, 0
    compiled = stepwell.compile(model, (x, known))
    ours, theirs = compiled(x, known), model(x, known)
    torch.testing.assert_close(ours[:3], theirs[:3])
    assert_each_pixel_is_close(ours[3], theirs[3])
    torch.testing.assert_close(ours[4][:, 3, :13], theirs[4][:, 3, :13])
    reasons = [
        text.split("weights are ")[1] for text in remarks_of(compiled, "use-winograd", False)
    ]
    assert [reason.split()[0] for reason in reasons] == ["whole", "sparse", "sparse"]


@torch.no_grad()
def test_a_stage_without_importances_is_guarded_too(tmp_path):
    model, x = nn.Conv2d(32, 32, 3, padding=1), r(1, 32, 24, 24)
    stepwell.compile(model, (x,), dump=tmp_path)
    stage = stage_file(tmp_path, "use-winograd")
    text, count = re.subn(r"(kernel.yield %\w+, %\w+), %\w+", r"\1", stage.read_text())
    assert count == 1
    stage.write_text("".join(x for x in text.splitlines(True) if "importance" not in x))
    x[0, 5, 9, 9] = NAN
    assert_each_pixel_is_close(stepwell.compile(stage)(x), model(x))


def test_what_the_model_does_not_read_cannot_reach_a_result():
    model = Model(
        lambda m, x: m.second(m.first(x)[:, :, :23, :23]),
        first=nn.Conv2d(32, 32, 1),
        second=nn.Conv2d(32, 32, 3),
    )
    x = r(1, 32, 28, 28)
    x[:, :, 23:], x[:, :, :, 23:] = 1e30, 1e30
    assert_close_overall(stepwell.compile(model, (x,))(x), model(x))


def test_it_declines_with_a_reason():
    model = Model(
        lambda m, x, y: [m.wide(x), m.broken(y), m.exact(y.double())],
        wide=nn.Conv2d(256, 256, 3),
        broken=nn.Conv2d(32, 32, 3),
        exact=nn.Conv2d(32, 32, 3).double(),
    )
    model.broken.weight.data[0, 0, 0, 0] = NAN
    compiled = stepwell.compile(model, (r(1, 256, 4, 4), r(1, 32, 24, 24)))
    assert not remarks_of(compiled, "use-winograd", True)
    assert remarks_of(compiled, "use-winograd", False) == [
        "wide: transforms and larger weights would cost what it saves",
        "exact: its weights are not constant, finite and in float32",
    ]
