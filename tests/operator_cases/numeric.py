"""Functions, division, bits, transforms and linear algebra."""

import torch
import torch.nn.functional as F
from support import INF, Model
from torch import nn

from .inputs import r, special

aten = torch.ops.aten


def each(names, space=torch):
    return lambda *inputs: [getattr(space, name)(*inputs) for name in names.split()]


def divisions(x, y):
    rounded = (torch.div(x, by, rounding_mode=mode) for mode in ("floor", "trunc") for by in (y, 3))
    return *rounded, x % y, x.fmod(y), x % 7, aten.div.Scalar_mode(x, 2, rounding_mode="floor")


def integer_arithmetic(x, y):
    shifted = x << y, x >> y, x.bitwise_left_shift(3), x.bitwise_right_shift(y % 5)
    return *divisions(x, y), *shifted, x**y, x**11, 3**y, x.gcd(y), x.lcm(y), x.sign(), x.prod(1)


def spectra(x, kernel):
    spectrum = torch.fft.rfft(x)
    turned = torch.view_as_complex(x.view(-1, 30, 2)) * torch.polar(kernel[:30], kernel[30:])
    return (
        torch.fft.irfft(spectrum * torch.fft.rfft(kernel).conj()),
        torch.view_as_real(torch.fft.fft2(x[:, :17], norm="ortho")),
        torch.fft.ifft((spectrum + 1j) / (spectrum[:1] + 99), 14).imag,
        torch.view_as_real(turned.exp() - turned.sum(0)),
        torch.stft(x, 16, 5, window=torch.hann_window(16), return_complex=True).abs(),
    )


def systems(a, b):
    square = a @ a.mT + torch.eye(5)
    return (
        *each("det slogdet inv cholesky lu_factor", torch.linalg)(square),
        torch.linalg.lu(a[..., :3]),
        torch.linalg.solve(a, b),
        torch.linalg.lu_solve(*torch.linalg.lu_factor(square), b, adjoint=True),
        torch.linalg.solve_triangular(square, b.mT, upper=True, left=False),
        torch.cholesky_solve(b, square.tril()),
    )


FUNCTIONS = """trunc round sign signbit isinf angle exp2 expm1 log2 log10 log1p tan asin acos atan
    sinh asinh acosh atanh"""
BESSEL = """i0e i1 i1e modified_bessel_i0 modified_bessel_i1 modified_bessel_k0 modified_bessel_k1
    scaled_modified_bessel_k0 scaled_modified_bessel_k1 spherical_bessel_j0"""

CASES = {
    "generator": lambda: (
        lambda key, counter: torch.ops.stepwell.threefry(key, counter),
        *(torch.randint(-(1 << 62), 1 << 62, shape) for shape in ([3, 1], [21])),
    ),
    "dynamic-grid": lambda: (lambda x: torch.ops.stepwell.round_to_grid(x.float(), 127), r(5, 21)),
    "functions": lambda: (each(FUNCTIONS), torch.cat([special(), torch.arange(-3, 4) / 2])),
    "angle-of-integers": lambda: (torch.angle, torch.arange(-2, 3)),
    "more-functions": lambda: (
        lambda x: (x.cosh(), F.elu(x, 0.7), F.selu(x), x.round(decimals=2), x.round(decimals=-1)),
        special(),
    ),
    "functions-of-two": lambda: (
        each("fmax fmin atan2 hypot copysign nextafter"),
        special()[:, None],
        special(),
    ),
    "float-divisions": lambda: (divisions, special()[:, None].clamp(-1e9, 1e9), special()[8:]),
    "division-by-float-zero": lambda: (divisions, special()[:7, None], special()[:7]),
    "integer-arithmetic": lambda: (
        integer_arithmetic,
        torch.tensor([0, 1, -1, 7, -7, 100, -127, 64], dtype=torch.int32)[:, None],
        torch.tensor([1, -1, 2, -2, 7, -3, 8, 63, 70], dtype=torch.int32),
    ),
    "exponents": lambda: (
        lambda x, n: (x.frexp(), x.ldexp(n)),
        special(),
        torch.randint(-40, 40, (37,)),
    ),
    "reinterpretation": lambda: (
        lambda x: [x.view(t) for t in (torch.int32, torch.uint8, torch.int64, torch.float64)],
        r(3, 4),
    ),
    "error-functions": lambda: (
        each("erfc erfcx erfinv ndtri", torch.special),
        torch.cat([special().clamp(min=-5), torch.rand(30)]).double(),
    ),
    "gamma": lambda: (
        lambda x: (
            x.lgamma(),
            x.digamma(),
            x.polygamma(2),
            x.polygamma(3),
            torch.special.zeta(x + 9, x.abs()),
        ),
        r(40).double() * 3,
    ),
    "bessel": lambda: (
        lambda x: (x.i0(), *each(BESSEL, torch.special)(x)),
        torch.logspace(-6, 2.5, 40).double(),
    ),
    "bessel-j-and-y": lambda: (
        each("bessel_j0 bessel_j1 bessel_y0 bessel_y1", torch.special),
        torch.cat([special()[:7], torch.linspace(0.1, 30, 40)]),
    ),
    "vector-norms": lambda: (
        lambda x: [torch.linalg.vector_norm(x, p, 1) for p in (0, 3, -1.5, INF, -INF)],
        r(3, 9),
    ),
    "moments-and-products": lambda: (
        lambda x: (torch.var_mean(x, 1), x.prod(), x.prod(0), x.cumprod(1), x.logcumsumexp(0)),
        r(5, 9),
    ),
    "linspace": lambda: (
        lambda x: (
            torch.linspace(-3, 4, 50, dtype=torch.long),
            torch.linspace(x[0], 2.5, 7),
            torch.linspace(1, 2, 1),
        ),
        r(2),
    ),
    "distances": lambda: (lambda x: (torch.cdist(x, x[:2] + 1, 1.5), torch.pdist(x)), r(5, 9)),
    "spectra": lambda: (spectra, r(3, 60), r(60) / 4),
    "systems": lambda: (systems, r(2, 5, 5).double(), r(2, 5, 3).double()),
    "experts": lambda: (
        Model(
            lambda m, x, ends: torch._grouped_mm(x, m.w.mT, ends).float(),
            w=r(4, 24, 8).bfloat16().round(),
        ),
        r(19, 8).bfloat16().round(),
        torch.tensor([3, 3, 17, 19], dtype=torch.int32),
    ),
    "recurrent": lambda: (nn.LSTM(5, 7), r(4, 2, 5)),
}
