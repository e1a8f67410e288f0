"""Numbers with about twice the precision of a function's result.

For a float32 result that is one float64, and for a float64 result the sum of two, known as a
double-double. So each function is written once, and only its last step rounds noticeably.
Infinities do not survive the arithmetic on two parts: a function deals with them itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import reduce
from typing import TypeAlias

from xdsl.dialects import math as ops

from .values import Value

Term: TypeAlias = "Wide | Value | Decimal | float"


@dataclass(frozen=True)
class Wide:
    high: Value
    low: Value | None = None
    """What `high` lacks. None stands for 0."""

    @property
    def _has_two_parts(self) -> bool:
        return self.high.within.is_double

    @property
    def rounded(self) -> Value:
        return self.high if self.low is None else self.high + self.low

    def like(self, other: Term) -> Wide:
        if isinstance(other, Wide):
            return other
        if isinstance(other, Value):
            return Wide(other)
        low = float(Fraction(other) - Fraction(high := float(other))) * self._has_two_parts
        return Wide(self.high.like(high), self.high.like(low) if low else None)

    def __neg__(self) -> Wide:
        return Wide(-self.high, self.low and -self.low)

    def __add__(self, term: Term) -> Wide:
        other = self.like(term)
        total = self.high + other.high
        if not self._has_two_parts:
            return Wide(total)
        added = total - self.high
        lost = (self.high - (total - added)) + (other.high - added)
        return Wide(total, _sum(lost, self.low, other.low))

    def plus_smaller(self, term: Term) -> Wide:
        """A sum in half the steps, for a term whose exponent is no greater, or where this is 0."""
        other = self.like(term)
        total = self.high + other.high
        if not self._has_two_parts:
            return Wide(total)
        return Wide(total, _sum(other.high - (total - self.high), self.low, other.low))

    def __sub__(self, term: Term) -> Wide:
        return self + -self.like(term)

    def __rsub__(self, term: Decimal | float) -> Wide:
        return -self + term

    def __mul__(self, factor: Term) -> Wide:
        other = self.like(factor)
        product = self.high * other.high
        if not self._has_two_parts:
            return Wide(product)
        low = self.high.product_error(other.high, product)
        for x, y in ((self, other), (other, self)):
            low = low if x.low is None else x.low.fma(y.high, low)
        return Wide(product, low)

    def __truediv__(self, divisor: Term) -> Wide:
        other = self.like(divisor)
        if not self._has_two_parts:
            return Wide(self.high / other.high)
        reciprocal = 1 / other.high
        quotient = self.high * reciprocal
        rest = _sum(self.high.minus_product(quotient, other.high), self.low)
        rest = rest if other.low is None else (-quotient).fma(other.low, rest)
        return Wide(quotient, rest * reciprocal)

    def fma(self, factor: Term, term: Term) -> Wide:
        if not self._has_two_parts:
            return Wide(self.high.fma(self.like(factor).high, self.like(term).high))
        return self * factor + term

    def sqrt(self) -> Wide:
        root = self.high.apply(ops.SqrtOp)
        if not self._has_two_parts:
            return Wide(root)
        rest = _sum(self.high.minus_product(root, root), self.low)
        return Wide(root, rest / (root + root).at_least(2.0**-1000))

    def scaled(self, power_of_two: Value | float) -> Wide:
        return Wide(self.high * power_of_two, self.low and self.low * power_of_two)

    def normalised(self) -> Wide:
        """The same number with all that it can hold in `high`, as is needed after cancellation."""
        return self if self.low is None else Wide(self.high).plus_smaller(self.low)

    def where(self, condition: Value, otherwise: Term) -> Wide:
        other = self.like(otherwise)
        low = (self.low or other.low) and condition.select(self.low or 0, other.low or 0)
        return Wide(condition.select(self.high, other.high), low)

    def polynomial(self, coefficients: Sequence[Decimal], wide_terms: int) -> Wide:
        """Horner's rule. After the first `wide_terms`, the terms are small enough for float64."""
        total = Wide(self.high.polynomial(coefficients[wide_terms:]))
        for coefficient in reversed(coefficients[:wide_terms]):
            total = total.fma(self, coefficient)
        return total

    def odd_polynomial(self, coefficients: Sequence[Decimal], wide_terms: int) -> Wide:
        """x * p(x²)"""
        return self * (self * self).polynomial(coefficients, wide_terms)


def _sum(*terms: Value | None) -> Value:
    return reduce(Value.__add__, filter(None, terms))
