"""Trigonometric functions and their inverses, from one polynomial for sin and one for atan."""

import math
from decimal import Decimal
from fractions import Fraction

from ...to_kernel.fitting import PI, PRECISE, fit, series
from .values import ROUNDER, Value
from .wide import Wide

# Greater angles need more digits of pi than three float64s have, and go to the C library.
LARGEST_ANGLE = 2.0**40


def _parts_of_pi() -> list[float]:
    parts: list[float] = []
    for _ in range(3):
        parts.append(float(Fraction(PI) - sum(map(Fraction, parts))))
    return parts


def _sin_over_r(square: Decimal) -> Decimal:
    """sin(r) / r, as a function of r²."""
    return series(1, lambda n: -square / (2 * n * (2 * n + 1)))


def _atan_over_t(square: Decimal) -> Decimal:
    """atan(t) / t, as a function of t²."""
    return series(1, lambda n: -square * (2 * n - 1) / (2 * n + 1))


def _sine(x: Value, shifted: bool) -> Wide:
    """sin(x), or if `shifted` by a quarter turn, cos(x). Both are ±sin(x - n * pi)."""
    whole = (x.fma(1 / math.pi, 0.5) + ROUNDER) if shifted else x.fma(1 / math.pi, ROUNDER)
    n = whole - ROUNDER - 0.5 if shifted else whole - ROUNDER
    first, second, third = _parts_of_pi()
    if not x.within.is_double:
        r = Wide(n.fma(-second, x.minus_product(n, first)))
    else:
        # Only for the cosine of a small angle does the first difference round.
        start = Wide(x.minus_product(n, first))
        if shifted:
            start = (Wide(n * -first) + x).where(abs(n) < 1, start)
        r = (start - Wide(n) * second).plus_smaller(n * -third).normalised()
    sine = r.odd_polynomial(fit(_sin_over_r, 0, 2.47, x.within.bits), wide_terms=2)
    return sine.scaled(((whole.bits << 63) | x.like(1).bits).as_float)


def _of_any_angle(result: Value, name: str, x: Value) -> Value:
    return result.unless(abs(x) > LARGEST_ANGLE, name, x)


def sin(x: Value) -> Value:
    return _of_any_angle(x.equals(0).select(x, _sine(x, False).rounded), "sin", x)


def cos(x: Value) -> Value:
    return _of_any_angle(_sine(x, True).rounded, "cos", x)


def tan(x: Value) -> Value:
    quotient = _sine(x, False) / _sine(x, True)
    return _of_any_angle(x.equals(0).select(x, quotient.rounded), "tan", x)


def _angle(y: Wide, x: Wide, is_left: Value | None = None) -> Value:
    """The angle of the point (x, y), or where it `is_left` of (-x, y). Neither is negative.

    It is a multiple of pi / 4, plus or minus an angle of at most pi / 8.
    """
    is_steep = y.high > x.high
    small, large = x.where(is_steep, y), y.where(is_steep, x)
    is_diagonal = small.high > large.high * math.tan(math.pi / 8)
    rise = (-large).plus_smaller(small).normalised().where(is_diagonal, small)
    t = rise / large.plus_smaller(small).where(is_diagonal, large)
    eighths = is_diagonal.select(1, is_steep.select(2, 0))
    sign = is_steep.select(-1, 1)
    if is_left is not None:
        eighths, sign = is_left.select(4 - eighths, eighths), is_left.select(-sign, sign)
    rest = t.scaled(sign).odd_polynomial(fit(_atan_over_t, 0, 0.172, sign.within.bits), 1)
    return (Wide(eighths) * PRECISE.divide(PI, 4)).plus_smaller(rest).rounded


def atan(x: Value) -> Value:
    return _angle(Wide(abs(x).at_most(2.0**100)), Wide(x.like(1))).with_sign_of(x)


def atan2(y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    if x.within.is_double:
        # Scaled so that neither a sum overflows, nor the remainder of the division underflows.
        large = rise.at_least(run)
        scale = (large > 2.0**500).select(large.equals(math.inf).select(0, 2.0**-400), 2.0**400)
        rise, run = (size.equals(math.inf).select(1, size * scale) for size in (rise, run))
    else:  # float64 has numbers that are as good as infinite
        rise, run = rise.at_most(2.0**500), run.at_most(2.0**500)
    is_left = x.bits.compare("slt", 0)
    return _angle(Wide(rise), Wide(run.at_least(2.0**-900)), is_left).with_sign_of(y)


def _other_side(x: Value) -> Wide:
    """sqrt(1 - x²)"""
    return ((1 - Wide(x)) * (Wide(x) + 1)).sqrt()


def asin(x: Value) -> Value:
    return _angle(Wide(abs(x)), _other_side(x)).with_sign_of(x)


def acos(x: Value) -> Value:
    return _angle(_other_side(x), Wide(abs(x)), x < 0)


def hypot(x: Value, y: Value) -> Value:
    x, y = abs(x), abs(y)
    large, scale = x.at_least(y), x.like(1)
    if x.within.is_double:  # the greater square must neither overflow nor underflow
        scale = (large > 2.0**400).select(2.0**-600, (large < 2.0**-400).select(2.0**600, 1))
    run, rise = Wide(x * scale), Wide(y * scale)
    length = (run * run + rise * rise).sqrt().rounded / scale
    return (x.equals(math.inf) | y.equals(math.inf)).select(math.inf, length)
