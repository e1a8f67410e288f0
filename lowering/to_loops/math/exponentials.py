"""Exponentials and hyperbolic functions, from one polynomial for exp near 0."""

from __future__ import annotations

from dataclasses import dataclass
from decimal import Decimal

from ...to_kernel.fitting import PRECISE, fit, series
from .values import EXPONENT_BIAS, MANTISSA_BITS, ROUNDER, Value
from .wide import Wide

LOG_2 = Decimal(2).ln(PRECISE)
# log(2) in two parts. The first has few bits, so that its product with an exponent is exact.
LOG_2_HIGH = round(float(LOG_2) * 2**40) / 2**40
LOG_2_LOW = float(PRECISE.subtract(LOG_2, Decimal(LOG_2_HIGH)))
# From this argument on, exp(-x) is nothing beside 1.
NEGLIGIBLE = 50


def _beyond_linear(r: Decimal) -> Decimal:
    """(exp(r) - 1 - r) / r²"""
    return series(Decimal("0.5"), lambda n: r / (n + 2))


def _limit(x: Value) -> int:
    """An argument at which exp has long overflowed the result's type."""
    return 750 if x.within.is_double else 200


@dataclass(frozen=True)
class Exponential:
    """The number 2^exponent * (1 + excess), where the excess is between -0.3 and 0.42."""

    exponent: Value
    excess: Wide
    """Not normalised: its low part is all beyond the linear term."""

    @staticmethod
    def of(x: Wide) -> Exponential:
        """exp(x). An argument beyond the limit counts as the limit."""
        limit = _limit(x.high)
        high = x.high.at_least(-limit).at_most(limit)
        n = high.fma(1 / float(LOG_2), ROUNDER) - ROUNDER
        if not high.within.is_double:
            return Exponential.reduced(n, Wide(n.fma(-float(LOG_2), high)))
        low = n * -LOG_2_LOW
        if x.low is not None:
            low += high.equals(x.high).select(x.low, 0)
        return Exponential.reduced(n, Wide(n.fma(-LOG_2_HIGH, high), low))

    @staticmethod
    def reduced(n: Value, r: Wide) -> Exponential:
        """2^n * exp(r), for |r| <= log(2) / 2."""
        near = r.rounded
        # The polynomial's term is under a fifth of the excess.
        curve = near.polynomial(fit(_beyond_linear, -0.347, 0.347, n.within.bits - 2))
        if r.low is None:
            return Exponential(n, Wide(curve.fma(near * near, near)))
        return Exponential(n, Wide(r.high, curve.fma(near * near, r.low)))

    @property
    def mantissa(self) -> Wide:
        return self.excess.like(1).plus_smaller(self.excess).normalised()

    @property
    def unit(self) -> Value:
        """What 1 is on the mantissa's scale, or something negligible where it is."""
        return (-self.exponent).at_least(-200).power_of_two

    @property
    def less_one(self) -> Wide:
        """exp(x) - 1 on the mantissa's scale, for x >= -NEGLIGIBLE."""
        return (1 - Wide(self.unit) + self.excess.normalised()).normalised()

    def scale(self, mantissa: Wide, shift: int = 0) -> Value:
        """mantissa * 2^(exponent + shift), rounded."""
        n = self.exponent + shift if shift else self.exponent
        if not n.within.is_double:
            return mantissa.high * n.power_of_two
        # Two factors, so that subnormal results and overflow round as they should. What vanishes
        # is multiplied by 0 instead: an underflow is very slow on some CPUs.
        both = (n + (ROUNDER + 2 * EXPONENT_BIAS)).bits
        half = both >> 1
        first, second = ((x << MANTISSA_BITS).as_float for x in (half, both - half))
        return mantissa.rounded * first * (n < -1078).select(0, second)

    @property
    def rounded(self) -> Value:
        return self.scale(self.excess.like(1).plus_smaller(self.excess))


def exp(x: Value) -> Value:
    return Exponential.of(Wide(x)).rounded


def exp2(x: Value) -> Value:
    limit = 1.45 * _limit(x)
    x = x.at_least(-limit).at_most(limit)
    n = x.nearest_integer
    return Exponential.reduced(n, Wide(x - n) * LOG_2).rounded


def expm1(x: Value) -> Value:
    power = Exponential.of(Wide(x.at_least(-NEGLIGIBLE)))
    return power.scale(power.less_one).with_sign_of(x)


def sinh(x: Value) -> Value:
    """(d + d / exp(x)) / 2, where d = exp(x) - 1, so that nothing cancels."""
    power = Exponential.of(Wide(abs(x)))
    d = power.less_one
    twice = d.plus_smaller((d / power.mantissa).scaled(power.unit))
    return power.scale(twice, shift=-1).with_sign_of(x)


def cosh(x: Value) -> Value:
    power = Exponential.of(Wide(abs(x)))
    growing, unit = power.mantissa, power.unit
    return power.scale(growing.plus_smaller(Wide(unit * unit) / growing), shift=-1)


def tanh(x: Value) -> Value:
    """d / (d + 2), where d = exp(2x) - 1."""
    power = Exponential.of(Wide((abs(x) * 2).at_most(NEGLIGIBLE)))
    d = power.less_one
    return (d / (d + power.unit * 2)).rounded.with_sign_of(x)
