import pytest
import torch
from support import NAN, Model, assert_close_overall, randomised, remarks_of
from torch import nn

import stepwell
from stepwell.lowering.winograd import choice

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


def test_a_nan_stays_within_its_tiles_and_without_the_pass_within_its_windows():
    model, x = nn.Conv2d(32, 32, 3, padding=1), r(1, 32, 24, 24)
    x[0, 5, 9, 9] = NAN
    expected = model(x).isnan()
    assert torch.equal(stepwell.compile(model, (x,), disable=["use-winograd"])(x).isnan(), expected)
    spread = stepwell.compile(model, (x,))(x).isnan()
    assert spread[expected].all()
    assert spread.sum() == spread[:, :, 8:12, 8:12].sum()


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
        lambda m, x, y: [m.wide(x), m.broken(y)],
        wide=nn.Conv2d(256, 256, 3),
        broken=nn.Conv2d(32, 32, 3),
    )
    model.broken.weight.data[0, 0, 0, 0] = NAN
    compiled = stepwell.compile(model, (r(1, 256, 4, 4), r(1, 32, 24, 24)))
    assert remarks_of(compiled, "use-winograd", False) == [
        "wide: transforms and larger weights would cost what it saves",
        "broken: its weights are not constant, finite and in float32",
    ]
