"""Logarithms, powers and inverse hyperbolic functions, from one polynomial for log near 1."""

import math
from decimal import Decimal

from ...to_kernel.fitting import PRECISE, fit, series
from .exponentials import LOG_2, Exponential
from .values import EXPONENT_BIAS, MANTISSA_BITS, ROUNDER, Value, bits_of
from .wide import Wide

# Models truncate multiples of a float32 logarithm to integers, so its last bit matters.
FLOAT32_BITS = 44
# A power multiplies the logarithm's error by up to 745.
POWER_BITS = 68


def _log_over_s(square: Decimal) -> Decimal:
    """log((2 + s) / (2 - s)) / s, as a function of s²."""
    return series(1, lambda n: square / 4 * (2 * n - 1) / (2 * n + 1))


def _split(x: Value) -> tuple[Value, Value]:
    """A positive normal number as 2^n * m, with m between sqrt(1/2) and sqrt(2). Returns n, m."""
    least = bits_of(math.sqrt(0.5))
    shifted = x.bits + (bits_of(1) - least)
    n = ((shifted >> MANTISSA_BITS) | bits_of(ROUNDER)).as_float - (ROUNDER + EXPONENT_BIAS)
    return n, ((shifted & ((1 << MANTISSA_BITS) - 1)) + least).as_float


def _reduced(n: Value, f: Wide, for_power: bool = False) -> Wide:
    """log(2^n * (1 + f)), for 1 + f between sqrt(1/2) and sqrt(2)."""
    bits = (POWER_BITS if for_power else n.within.bits) if n.within.is_double else FLOAT32_BITS
    s = f / f.fma(0.5, 1)
    near_one = s.odd_polynomial(fit(_log_over_s, 0, 0.118, bits), 3 if for_power else 1)
    return Wide(n).fma(LOG_2, near_one)


def log_of_positive(x: Value, for_power: bool = False) -> Wide:
    """log(x), for a finite x above 0."""
    if not x.within.is_double:
        n, m = _split(x)
        return _reduced(n, Wide(m - 1))
    is_subnormal = x < 2.0**-1022
    n, m = _split(x * is_subnormal.select(2.0**MANTISSA_BITS, 1))
    return _reduced(n - is_subnormal.select(MANTISSA_BITS, 0), Wide(m - 1), for_power)


def _log1p(x: Wide, doublings: Value | None = None) -> Value:
    """log((1 + x) * 2^doublings), for x between -1 and 2^1000."""
    n, _ = _split(x.high + 1)
    unit = (-n).power_of_two
    f = x.fma(unit, unit - 1).normalised()
    return _reduced(n if doublings is None else n + doublings, f).rounded


def _moderated(x: Value) -> tuple[Value, Value | None]:
    """x, halved until its square cannot overflow, and the number of halvings.

    Where there are any, x stays so large that each function here is log(x) plus a constant.
    """
    if not x.within.is_double:
        return x, None
    halvings = (_split(abs(x))[0] - 100).at_least(0)
    return x * (-halvings).power_of_two, halvings


def _within_domain(result: Value, x: Value, at_zero: float = -math.inf) -> Value:
    """`result` where x is finite and above 0, and elsewhere what log(x) is."""
    return (x > 0).select((x < math.inf).select(result, x), x.equals(0).select(at_zero, math.nan))


def log(x: Value) -> Value:
    return _within_domain(log_of_positive(x).rounded, x)


def log2(x: Value) -> Value:
    return _within_domain((log_of_positive(x) * PRECISE.divide(1, LOG_2)).rounded, x)


def log10(x: Value) -> Value:
    return _within_domain((log_of_positive(x) * PRECISE.divide(1, PRECISE.ln(10))).rounded, x)


def log1p(x: Value) -> Value:
    moderate, halvings = _moderated(x)
    return _within_domain(_log1p(Wide(moderate), halvings).with_sign_of(x), x + 1)


def asinh(x: Value) -> Value:
    """log1p(x + x² / (1 + sqrt(1 + x²)))"""
    size, halvings = _moderated(abs(x))
    square = Wide(size) * size
    result = _log1p(Wide(size).plus_smaller(square / ((square + 1).sqrt() + 1)), halvings)
    return (abs(x) < math.inf).select(result.with_sign_of(x), x)


def acosh(x: Value) -> Value:
    """log1p(t + sqrt(t * (t + 2))), where t = x - 1."""
    size, halvings = _moderated(x)
    t = Wide(size) - 1
    return _within_domain(_log1p((t * (t + 2)).sqrt().plus_smaller(t), halvings), x - 1, at_zero=0)


def atanh(x: Value) -> Value:
    """log1p(2x / (1 - x)) / 2"""
    size = abs(x)
    result = _log1p(Wide(size + size) / (1 - Wide(size))) * 0.5
    return _within_domain(result, 1 - size, at_zero=math.inf).with_sign_of(x)


def powf(x: Value, y: Value) -> Value:
    """exp(y * log|x|), with the signs and the special cases of C's pow."""
    # Beyond this, y is even, and every base but 1 overflows or vanishes.
    size, y = abs(x), y.at_least(-(2.0**70)).at_most(2.0**70)
    is_finite = size < math.inf
    at_an_end = y * size.equals(0).select(-math.inf, size)
    exponent = (log_of_positive(size, for_power=True) * y).where(is_finite & (size > 0), at_an_end)
    result = Exponential.of(exponent).rounded
    is_whole, half = y.equals(y.nearest_integer), y * 0.5
    is_odd = is_whole & half.compare("one", half.nearest_integer)
    result = is_odd.select(result.with_sign_of(x), result)
    result = ((x < 0) & is_finite).select(is_whole.select(result, math.nan), result)
    return (x.equals(1) | y.equals(0)).select(1, result)
