"""The error function, its complement and its inverse."""

import math
from decimal import Decimal
from statistics import NormalDist

from ...to_kernel.fitting import PI, fit, series
from .exponentials import Exponential
from .logarithms import log_of_positive
from .values import Value
from .wide import Wide

# erfc is fitted in 1 / (x + PIVOT), and erfinv in 1 / sqrt(OFFSET - log(1 - x²)). That keeps their
# singularities so far from the range that one polynomial covers all of it.
PIVOT, OFFSET = 4, 12


def _erf_over_x(square: Decimal) -> Decimal:
    """erf(x) / x, as a function of x²."""
    return series(2 / PI.sqrt(), lambda n: 2 * square / (2 * n + 1)) * (-square).exp()


def _scaled_erfc(x: Decimal) -> Decimal:
    """exp(x²) * erfc(x). Where the difference would cancel, it is Laplace's continued fraction."""
    if x < 7:
        return (1 - x * _erf_over_x(x * x)) * (x * x).exp()
    denominator = x
    for n in range(80, 0, -1):
        denominator = x + n / (2 * denominator)
    return 1 / (denominator * PI.sqrt())


def _erfc_curve(u: Decimal) -> Decimal:
    return _scaled_erfc(1 / u - PIVOT) / u


def _erfinv_curve(u: Decimal) -> Decimal:
    """u * erfinv(x) / x. Newton's method doubles the digits of a float64 estimate."""
    gap = (OFFSET - 1 / (u * u)).exp()
    x = (1 - gap).sqrt()
    z = Decimal(-NormalDist().inv_cdf(float(gap / (1 + x)) / 2) / math.sqrt(2))
    for _ in range(2):
        z += (x - z * _erf_over_x(z * z)) * (z * z).exp() * PI.sqrt() / 2
    return u * z / x


def _erfc_of_size(size: Value) -> tuple[Exponential, Wide]:
    """erfc(size), as an exponential and a mantissa on its scale."""
    vanishes_at = 27.5 if size.within.is_double else 10.5
    x = Wide(size.at_most(vanishes_at))
    u, low, high = x.like(1) / (x + PIVOT), 1 / (vanishes_at + PIVOT), 1 / PIVOT
    middle = (low + high) / 2
    curve = fit(_erfc_curve, low, high, size.within.bits - 1, middle)
    power = Exponential.of(-(x * x))
    return power, (u - middle).normalised().polynomial(curve, wide_terms=4) * u * power.mantissa


def erfc(x: Value) -> Value:
    power, mantissa = _erfc_of_size(abs(x))
    tail = power.scale(mantissa)
    return (x < 0).select(2 - tail, tail)


def erf(x: Value) -> Value:
    size = abs(x).at_most(6)  # erf(6) rounds to 1
    power, mantissa = _erfc_of_size(size)
    near = Wide(size).odd_polynomial(fit(_erf_over_x, 0, 1, x.within.bits), wide_terms=2)
    return (size > 1).select(1 - power.scale(mantissa), near.rounded).with_sign_of(x)


def erfinv(x: Value) -> Value:
    size = abs(x)
    largest = 36.1 if x.within.is_double else 16  # -log(1 - x²) just below 1
    gap = (1 - Wide(size)) * (Wide(size) + 1)
    root = (OFFSET - log_of_positive(gap.rounded)).sqrt()
    low, high = 1 / math.sqrt(OFFSET + largest), 1 / math.sqrt(OFFSET)
    middle = (low + high) / 2
    curve = fit(_erfinv_curve, low, high, x.within.bits - 2, middle)
    ratio = (root.like(1) / root - middle).normalised().polynomial(curve, wide_terms=2) * root
    at_an_end = size.equals(1).select(math.inf, math.nan)
    return (size < 1).select((ratio * size).rounded, at_an_end).with_sign_of(x)
