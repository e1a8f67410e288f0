"""The logarithm of the gamma function."""

from decimal import Decimal

from ...to_kernel.fitting import PI, PRECISE, fit, series
from .logarithms import log_of_positive
from .values import Value
from .wide import Wide

# Up to this, a polynomial times the zeros at 1 and 2 serves. Beyond it, Stirling's formula does.
LARGE = 4
HALF_LOG_TAU = PRECISE.divide(PRECISE.ln(PRECISE.multiply(PI, 2)), 2)


def _log_gamma(x: Decimal) -> Decimal:
    """From the series for Euler's integral, up to an end beyond which it has nothing."""
    end = 2 * x + 200
    return series(1 / x, lambda n: end / (x + n)).ln() + x * end.ln() - end


def _without_zeros(u: Decimal) -> Decimal:
    """lgamma(x) / ((x - 1) * (x - 2)), as a function of 1 / (x + 1)."""
    x = 1 / u - 1
    return _log_gamma(x) / ((x - 1) * (x - 2))


def _stirling_rest(inverse_square: Decimal) -> Decimal:
    """x times what Stirling's formula lacks, as a function of 1 / x²."""
    x = 1 / inverse_square.sqrt()
    return x * (_log_gamma(x) - (x - Decimal("0.5")) * x.ln() + x - HALF_LOG_TAU)


def lgamma(x: Value) -> Value:
    bits, log, is_small, is_large = x.within.bits, log_of_positive(x), x < 0.7, x > LARGE
    # For a small x, it is lgamma(x + 1) - log(x).
    shift = is_small.select(1, 0)
    u = Wide(x.like(1)) / (Wide(x) + is_large.select(0, shift + 1))
    low, high = 1 / (LARGE + 1), 1 / 1.7
    middle = (low + high) / 2
    curve = (u - middle).normalised().polynomial(fit(_without_zeros, low, high, bits, middle), 2)
    near = curve * (Wide(x) + (shift - 1)) * (Wide(x) + (shift - 2)) + (-log).where(is_small, 0)
    rest = u.high * (u.high * u.high).polynomial(fit(_stirling_rest, 0, LARGE**-2, bits - 6))
    far = (log - 1) * (Wide(x) - 0.5) + PRECISE.subtract(HALF_LOG_TAU, Decimal("0.5")) + rest
    result = far.where(is_large, near).rounded
    return result.unless(x.compare("ule", 0) | (x > 2.0**900), "lgamma", x)
