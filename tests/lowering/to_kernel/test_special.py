"""Special functions over their whole range, against PyTorch in float64."""

import pytest
import torch
from support import INF, NAN

import stepwell

pytestmark = [pytest.mark.sweep, pytest.mark.parametrize("dtype", [torch.float32, torch.float64])]

NAMES = """i0 i0e i1 i1e modified_bessel_k0 modified_bessel_k1 scaled_modified_bessel_k0
    scaled_modified_bessel_k1 ndtri"""
EDGES = [0.0, -0.0, 1, -1, 2, 8, INF, -INF, NAN]


def test_relative_errors(dtype):
    def model(x):
        results = {name: getattr(torch.special, name)(x) for name in NAMES.split()}
        return results | {"digamma": (x.abs() + 2).digamma(), "trigamma": x.abs().polygamma(1)}

    sizes = torch.cat([torch.logspace(-15, 30, 5000), torch.linspace(0, 12, 5000)])
    x = torch.cat([torch.tensor(EDGES), sizes, -sizes]).to(dtype)
    expected = model(x.double())
    for name, ours in stepwell.compile(model, x)(x).items():
        # PyTorch's trigamma stops its series early.
        rtol = max(1e-8 if name == "trigamma" else 1e-14, 2 * torch.finfo(dtype).eps)
        options = {"rtol": rtol, "atol": torch.finfo(dtype).tiny, "equal_nan": True}
        right = torch.isclose(ours, expected[name].to(dtype), **options)
        assert right.all(), (name, x[~right], ours[~right], expected[name][~right])


def test_nextafter_is_exact(dtype):
    info = torch.finfo(dtype)
    sizes = torch.tensor([*EDGES, info.max, info.tiny, info.tiny * info.eps], dtype=dtype)
    x, y = torch.cartesian_prod(*[torch.cat([sizes, -sizes])] * 2).T
    ours, theirs = stepwell.compile(lambda x, y: x.nextafter(y), (x, y))(x, y), x.nextafter(y)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(ours.nan_to_num().signbit(), theirs.nan_to_num().signbit())
