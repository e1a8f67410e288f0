"""Bessel functions. The modified ones are a polynomial near 0, and another in 1 / x beyond."""

import math
from collections.abc import Callable
from decimal import Decimal
from functools import cache, partial
from math import factorial

from xdsl.dialects import math as ops

from ....dialects.tensor import DType
from ..builder import KernelBuilder
from ..fitting import fit, series
from ..scalar import Scalar
from .special import in_float64, polynomial

# Where the second polynomial takes over.
LARGE_FOR_I, LARGE_FOR_K = 8, 2
# The trapezoidal rule converges exponentially for K's integral.
POINTS = 48

Curve = Callable[[int, Decimal], Decimal]
# The same function each time, so that it is fitted once.
_of_order = cache(partial[Decimal])


def _exact_i(order: int, x: Decimal) -> Decimal:
    return series(x / 2 if order else 1, lambda n: x * x / (4 * n * (n + order)))


def _exact_scaled_k(order: int, x: Decimal) -> Decimal:
    """exp(x) * K(x) is the integral of exp(x - x * cosh(t)) * cosh(order * t), from 0 on."""
    end = 1 + 55 / x  # this cosh(t) leaves nothing of the integrand
    growth = (end + (end * end - 1).sqrt()) ** (Decimal(1) / POINTS)
    coshs = [(growth**n + growth**-n) / 2 for n in range(1, POINTS)]
    return growth.ln() * sum(((x - x * c).exp() * c**order for c in coshs), Decimal("0.5"))


def _near_i(order: int, x: Decimal) -> Decimal:
    return _exact_i(order, x) * (-x).exp() / x**order


def _far_i(order: int, u: Decimal) -> Decimal:
    return _exact_i(order, 1 / u) * (-1 / u).exp() / u.sqrt()


def _near_k(order: int, square: Decimal) -> Decimal:
    """x^order * K(x) without its logarithmic term, as a function of x²."""
    x = square.sqrt()
    logarithmic = (-1) ** order * x.ln() * _exact_i(order, x)
    return (_exact_scaled_k(order, x) * (-x).exp() + logarithmic) * x**order


def _far_k(order: int, u: Decimal) -> Decimal:
    return _exact_scaled_k(order, 1 / u) / u.sqrt()


def _fitted(b: KernelBuilder, curve: Curve, order: int, x: Scalar, end: float) -> Scalar:
    """A polynomial that stands for a curve from 0 to `end`, as closely as the result needs."""
    bits = 54 if b.result.dtype is DType.f64 else 28
    coefficients = fit(_of_order(curve, order), 0, end, bits, origin=end / 2)
    return polynomial(x - end / 2, list(map(float, coefficients)))


def _far(b: KernelBuilder, curve: Curve, order: int, x: Scalar, large: float) -> Scalar:
    return _fitted(b, curve, order, inverse := 1 / x, 1 / large) * inverse.apply(ops.SqrtOp)


def _scaled_i(order: int, b: KernelBuilder, x: Scalar) -> Scalar:
    near = _fitted(b, _near_i, order, size := abs(x), LARGE_FOR_I)
    far = _far(b, _far_i, order, size, LARGE_FOR_I)
    value = (size > LARGE_FOR_I).select(far, near * size if order else near)
    return value.apply(ops.CopySignOp, x) if order else value


def _i(order: int, b: KernelBuilder, x: Scalar) -> Scalar:
    return _scaled_i(order, b, x) * abs(x).apply(ops.ExpOp)


def _k(order: int, is_scaled: bool, b: KernelBuilder, x: Scalar) -> Scalar:
    taylor = [0.5**order / (4**n * factorial(n) * factorial(n + order)) for n in range(13)]  # of I
    logarithmic = x.apply(ops.LogOp) * polynomial(x * x, taylor)
    rest = _fitted(b, _near_k, order, x * x, LARGE_FOR_K**2)
    near = rest / x + logarithmic * x if order else rest - logarithmic
    far, factor = _far(b, _far_k, order, x, LARGE_FOR_K), (x if is_scaled else -x).apply(ops.ExpOp)
    choices = (far, near * factor) if is_scaled else (far * factor, near)
    return x.equals(0).select(math.inf, (x > LARGE_FOR_K).select(*choices))


def _spherical(b: KernelBuilder, x: Scalar) -> Scalar:
    return x.equals(0).select(1, abs(x).equals(math.inf).select(0, x.apply(ops.SinOp) / x))


for order in (0, 1):
    in_float64(partial(_i, order), ("i0", "special_i1")[order])
    in_float64(partial(_i, order), f"special_modified_bessel_i{order}")
    in_float64(partial(_scaled_i, order), f"special_i{order}e")
    in_float64(partial(_k, order, True), f"special_scaled_modified_bessel_k{order}", of="x")
    in_float64(partial(_k, order, False), f"special_modified_bessel_k{order}")
for name in ("j0", "j1", "y0", "y1"):
    # x - x, since PyTorch gives NaN at the infinities.
    in_float64(lambda b, x, name=name: x.libm(name) + (x - x), f"special_bessel_{name}")
in_float64(_spherical, "special_spherical_bessel_j0", of="x")
