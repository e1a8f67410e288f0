"""A lower precision is measured, and a weight that would spoil the results stays in float."""

import copy
import math
import re

import pytest
import torch
import torch.nn.functional as F
from support import Model, in_sweep, randomised, remarks_of, stage_file
from torch import nn

import stepwell
from stepwell.compiler.precision.distance import Distance
from stepwell.compiler.precision.search import MOST_RUNS, spoiling
from stepwell.compiler.stages.dump import EXAMPLES

r = torch.randn


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def in_int8(model, *args, **options):
    return stepwell.compile(model, args, precision="int8", **options)


def left_in_float(compiled):
    messages = "\n".join(remarks_of(compiled, "quantise-to-int8", False))
    return set(re.findall(r"(\S+) stays in float", messages))


def assert_usable(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.05 * float(expected.abs().max()))


def test_features_of_unlike_range_are_equalised():
    spread = 10 ** torch.linspace(0, 3, 64)[torch.randperm(64)]
    model = nn.Sequential(nn.BatchNorm1d(64), nn.Linear(64, 96)).eval()
    model[0].running_var.copy_(spread**2)
    compiled = in_int8(model, torch.zeros(16, 64))
    assert remarks_of(compiled, "fold-batch-norm", True)
    assert not left_in_float(compiled)
    assert_usable(compiled(x := r(16, 64) * spread), model(x))


@pytest.mark.parametrize("sides", [(), (6, 7)])
def test_outlier_channels_are_equalised(sides):
    up, down = (
        nn.Conv2d(*pair, 3, padding=1) if sides else nn.Linear(*pair)
        for pair in ((64, 256), (256, 64))
    )
    model, large = randomised(nn.Sequential(up, nn.ReLU(), down)), [3, 70, 141, 200]
    up.weight[large] *= 1000
    up.bias[large] *= 1000
    down.weight[:, large] /= 1000
    compiled = in_int8(model, r(2, 64, *sides))
    assert not left_in_float(compiled)
    assert_usable(compiled(x := r(2, 64, *sides)), model(x))


def audio_model():
    def body(m, wave):
        spectrum = F.linear(wave.unflatten(1, (-1, 256)), m.basis)
        power = spectrum[..., :129] ** 2 + spectrum[..., 129:] ** 2
        features = (F.linear(power, m.bands) + 1e-10).log10()
        return features, m.head(features)

    angles = 2 * math.pi * torch.arange(129)[:, None].double() * torch.arange(256) / 256
    basis = torch.cat([angles.cos(), angles.sin()]).float() * torch.hann_window(256)
    bands = (1 - (torch.arange(129)[:, None] - torch.linspace(2, 126, 32)).abs() / 4).clamp(min=0)
    return Model(body, basis=basis, bands=bands.T.contiguous(), head=nn.Linear(32, 80))


def sound(batch, length):
    return 0.5 * torch.sin(torch.arange(length) * 0.21) + 0.01 * r(batch, length)


@pytest.mark.parametrize("example", [sound, torch.zeros, in_sweep(torch.ones), in_sweep(r)])
def test_an_audio_front_end_stays_in_float_whatever_the_example(example):
    model = audio_model()
    compiled = in_int8(model, example(2, 1024), dynamic_shapes=[({0: "batch"},)])
    (applied,) = remarks_of(compiled, "quantise-to-int8", True)
    assert applied.endswith("head.weight is stored as int8")
    assert left_in_float(compiled) == {"basis", "bands"}
    x = sound(1, 1024)
    for pair in zip(compiled(x), model(x), strict=True):
        assert_usable(*pair)
    assert compiled.verify(x)


def amplifying_model():
    """Its first layer is close in int8, but a sine magnifies that error for large inputs."""
    layers = {name: nn.Linear(64, 64) for name in ("first", "last")}
    return Model(lambda m, x: m.last(m.first(x).sin()), **layers)


def test_the_examples_decide_and_the_cache_knows(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("STEPWELL_CACHE_SIZE")
    model, x = amplifying_model(), r(8, 64)
    small, large, again = (in_int8(model, x * size) for size in (1, 100, 100))
    assert [f._record.is_reused for f in (small, large, again)] == [False, False, True]
    assert [left_in_float(f) for f in (small, again)] == [set(), {"first.weight"}]
    assert_usable(again(x * 100), model(x * 100))
    assert again.verify(x * 100)


def test_a_stage_is_measured_on_the_dumped_examples_or_on_given_ones(tmp_path):
    model, x = amplifying_model(), 100 * r(8, 64)
    stepwell.compile(model, (x,), dump=tmp_path)
    stage = stage_file(tmp_path, "fuse-rows")
    assert left_in_float(in_int8(stage)) == {"first.weight"}
    (tmp_path / EXAMPLES).unlink()
    assert not left_in_float(in_int8(stage))
    assert_usable(in_int8(stage, x)(x), model(x))


def test_a_weight_on_the_state_is_measured_once_that_is_filled():
    def body(m, x):
        y = m.feedback(m.kept).sin() + m.plain(x)
        m.kept.copy_(100 * x)
        return y

    layers = {name: nn.Linear(64, 64) for name in ("feedback", "plain")}
    model = Model(body, kept=torch.zeros(4, 64), **layers)
    compiled, eager = in_int8(model, r(4, 64)), copy.deepcopy(model)
    assert left_in_float(compiled) == {"feedback.weight"}
    for x in r(3, 4, 64):
        assert_usable(compiled(x), eager(x))


def test_tokens_of_all_ones_stand_for_any():
    model = nn.Sequential(nn.Embedding(50, 64, padding_idx=1), amplifying_model()).eval()
    model[0].weight *= 100
    compiled = in_int8(model, torch.ones(3, 9, dtype=torch.int64))
    assert left_in_float(compiled) == {"0.weight", "1.first.weight"}
    assert_usable(compiled(ids := torch.randint(50, (3, 9))), model(ids))


def test_an_offset_hides_no_spoiled_layer():
    """Each half of the features has its own outputs, so nothing in the weights shows their size."""
    model = Model(lambda m, x: m.layer(x)[:, 24:] + 1000, layer=nn.Linear(64, 64, bias=False))
    model.layer.weight[:24, 24:], model.layer.weight[24:, :24] = 0, 0
    x = r(8, 64)
    x[:, :24] *= 1000
    compiled = in_int8(model, x)
    assert_usable(compiled(x) - 1000, model(x) - 1000)


def test_a_branch_that_no_example_takes_stays_in_float():
    def body(m, x, flag):
        return torch.cond(flag, m.taken, m.other, (x,))

    model = Model(body, taken=nn.Linear(64, 64), other=nn.Linear(64, 64))
    compiled = in_int8(model, x := r(4, 64), torch.tensor(True))
    assert left_in_float(compiled) == {"other.weight"}
    torch.testing.assert_close(compiled(x, torch.tensor(False)), model.other(x))


@pytest.mark.parametrize(("culprits", "most_runs"), [(0, 1), (1, 16), (40, 2 * MOST_RUNS)])
def test_the_search_finds_what_spoils_in_few_runs(culprits, most_runs):
    errors, runs = {f"w{n}": 0.01 for n in range(100)}, []
    bad = {f"w{n * 7 % 100}" for n in range(culprits)}
    errors |= dict.fromkeys(bad, 0.5)

    def error_of(weights):
        runs.append(weights)
        return Distance(math.hypot(*map(errors.get, weights)))

    left_out = {weight for group in spoiling(list(errors), error_of) for weight in group.weights}
    assert left_out == bad or (culprits > 1 and left_out > bad)
    assert len(runs) <= most_runs
