"""Fourier transforms by each of their methods, against PyTorch in float64."""

import pytest
import torch
from support import NAN, in_sweep
from torch import fft

import stepwell


def transforms(x, dim=-1):
    signal, n = torch.complex(x, x.square()), x.shape[dim]
    spectra = fft.rfft(x, dim=dim), fft.ifft(signal, dim=dim, norm="ortho")
    return *map(torch.view_as_real, spectra), fft.irfft(signal, n, dim=dim)


def assert_accurate(compiled, model, x):
    for ours, true in zip(compiled(x), model(x.double()), strict=True):
        bound = 8 * torch.finfo(x.dtype).eps * float(true.abs().max())
        torch.testing.assert_close(ours.double(), true, rtol=0, atol=bound)


@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((19, 240), 1),  # one kernel, which transposes
        ((2, 22, 21), 1),  # one kernel, with its lanes along the last axis
        ((3, 37), 1),  # a convolution
        in_sweep((1, 1000), 1),  # a matrix
        *(in_sweep((17, n), 1) for n in (1, 2, 3, 4, 13, 16, 34, 91, 128, 400, 4096, 4100)),
        *(in_sweep(shape, 0) for shape in [(60, 3), (17, 40), (5000, 9), (2**20,), (10007,)]),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, in_sweep(torch.float64)])
def test_a_constant_length(shape, dim, dtype):
    def model(x):
        return transforms(x, dim)

    x = torch.randn(shape, dtype=dtype)
    assert_accurate(stepwell.compile(model, x), model, x)


def test_a_dynamic_length():
    def model(x):
        return (torch.view_as_real(fft.rfft(x)),)

    compiled = stepwell.compile(model, torch.randn(3, 9), None, [{0: "rows", 1: "n"}])
    for shape in [(1, 1), (2, 2), (1, 3), (5, 8), (2, 9), (17, 33), (2, 1000), (1, 100_003)]:
        assert_accurate(compiled, model, torch.randn(shape))


@pytest.mark.sweep
@pytest.mark.parametrize("target", [None, "x86-64-v2"])
def test_a_nan_stays_in_its_signal_and_threads_change_no_bit(target):
    x = torch.randn(200, 64)
    x[5, 7] = NAN
    one, three = (
        stepwell.compile(transforms, x[:9], None, [{0: "rows"}], target=target, threads=n)(x)
        for n in (1, 3)
    )
    torch.testing.assert_close(one, three, rtol=0, atol=0, equal_nan=True)
    for ours, theirs in zip(one, transforms(x), strict=True):
        assert ours[5].isnan().any()
        torch.testing.assert_close(ours[6:], theirs[6:])
        torch.testing.assert_close(ours[:5], theirs[:5])
