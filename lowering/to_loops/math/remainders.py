"""The exact remainder of a division of floats."""

from xdsl.dialects import math as ops

from .values import Value


def fmod(x: Value, y: Value) -> Value:
    size, step = abs(x), abs(y)
    quotient = (size / step).apply(ops.TruncOp)  # right, or rounded up to one too many
    rest = size.minus_product(quotient, step)
    result = (rest < 0).select(rest + step, rest).with_sign_of(x)
    is_rare = (quotient > 2.0**50) | (size.at_least(step) > 2.0**1000)
    return result.unless(is_rare, "fmod", x, y)
