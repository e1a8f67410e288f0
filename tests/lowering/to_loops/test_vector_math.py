"""The errors that docs/numerics.md states, against float64."""

import pytest
import torch
import torch.nn.functional as F
from support import INF, NAN

import stepwell
from stepwell.compiler.assembly import needs_of
from stepwell.lowering.target.cpu import NAMED_TARGETS

MOST_ULPS = {"exp": 1.1, "erf": 1.3, "tanh": 1.4}
# Without fused multiply-add, every step rounds twice.
MOST_ULPS_WITHOUT_FMA = 1.5
MOST_GELU_ERROR = 1.5e-7


def compiled(name, target=None):
    return stepwell.compile(
        lambda x: getattr(torch, name)(x), torch.ones(9), dynamic_shapes=[{0: "n"}], target=target
    )


def worst_ulps(function, name, x):
    exact = getattr(torch, name)(x.double())
    actual, rounded = function(x), exact.float()
    assert torch.equal(actual.isnan(), x.isnan())
    assert torch.equal(actual.isinf(), rounded.isinf())
    finite = rounded.isfinite()
    exponent = torch.frexp(exact.abs().clamp(min=2.0**-126)).exponent
    ulps = (actual - exact).abs() / torch.exp2(exponent.double() - 24)
    return float(ulps.where(finite, 0).max())


def floats(first, stop, step=1):
    return torch.arange(first, stop, step).int().view(torch.float32)


@pytest.mark.parametrize("name", MOST_ULPS)
@pytest.mark.parametrize("target", [None, "x86-64-v2"])
def test_a_sample_of_all_floats(name, target):
    if target and needs_of(NAMED_TARGETS[target]).missing():
        pytest.skip(f"this CPU cannot run {target}")
    function = compiled(name, target)
    has_fma = "llvm.fma." in function.stages["llvm"]
    x = torch.cat([floats(-(2**31), 2**31, 1021), torch.linspace(-105, 90, 1_000_001)])
    assert worst_ulps(function, name, x) <= (MOST_ULPS[name] if has_fma else MOST_ULPS_WITHOUT_FMA)


@pytest.mark.parametrize("name", MOST_ULPS)
def test_special_values_are_exact(name):
    x = torch.tensor([0.0, -0.0, INF, -INF, NAN, 200, -200, 1e-45, -1e-45])
    actual, expected = compiled(name)(x), getattr(torch, name)(x)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual[:4].signbit(), expected[:4].signbit())


def test_gelu_against_float64():
    function = stepwell.compile(lambda x: F.gelu(x), torch.ones(9), dynamic_shapes=[{0: "n"}])
    x = torch.cat([floats(-(2**31), 2**31, 1021), torch.linspace(-15, 15, 1_000_001)])
    x = x[x.isfinite() & (x.abs() > 1e-30)]
    exact = x.double() * torch.special.ndtr(x.double())
    assert ((function(x) - exact) / x).abs().max() <= MOST_GELU_ERROR
    special = torch.tensor([0.0, -0.0, INF, -INF, NAN, 3e38, -3e38, -20])
    expected = torch.tensor([0.0, -0.0, INF, NAN, NAN, 3e38, -0.0, -0.0])
    torch.testing.assert_close(function(special), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.sweep
@pytest.mark.parametrize("name", MOST_ULPS)
def test_every_float(name):
    function, chunk = compiled(name), 2**20
    worst = max(
        worst_ulps(function, name, floats(n, n + chunk)) for n in range(-(2**31), 2**31, chunk)
    )
    print(f"{name}: {worst:.3f} ulps")
    assert worst <= MOST_ULPS[name]
