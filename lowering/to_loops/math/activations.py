"""exp, erf, tanh and the normal CDF on float32 lanes, as branch-free polynomials.

The coefficients are minimax fits, rounded to float32 one at a time, on the ranges given beside
them. docs/numerics.md states the errors, and the tests hold them to it.
"""

import math
from collections.abc import Sequence

from xdsl.dialects import arith
from xdsl.dialects import math as ops
from xdsl.dialects.builtin import f32, i32
from xdsl.ir import SSAValue

from ..emitter import Emitter

# (exp(r) - 1 - r) / r², for |r| <= log(2) / 2
EXP = (0.49999994, 0.16666521, 0.041668262, 0.00836867, 0.0013820912)
# erf(x) / x - 1 in powers of x², for |x| <= 1
ERF_NEAR_ZERO = (
    0.12837917,
    -0.37612626,
    0.11283579,
    -0.026853347,
    0.005187162,
    -0.0007997853,
    7.806903e-05,
)
# log(1 - erf(x)) in powers of x - 1, for 1 <= x <= 4
LOG_ERFC = (-1.8496056, -2.63896, -0.8432181, -0.04104715, 0.009046319, -0.0011569681)
# (tanh(x) - x) / x³ in powers of x², for |x| <= 0.625
TANH_NEAR_ZERO = (-0.3333328, 0.13331406, -0.053736515, 0.020628167, -0.005692296)
# log2 of the normal distribution's tail beyond x, for 0 <= x <= 6.5. It keeps falling after that.
LOG2_TAIL = (
    -1,
    -1.151106,
    -0.4591986,
    -0.052532777,
    0.0071257856,
    -0.00019095709,
    -0.0001615754,
    3.3792203e-05,
    -2.339142e-06,
)
# 2^r, for |r| <= 1 / 2
EXP2 = (1, 0.693147, 0.24022247, 0.055507112, 0.009671295, 0.0013269424)
ROUGH_EXP2 = (1, 0.69328293, 0.24221096, 0.05500893)

# log(2) in two parts. The first has few bits, so that its product with an exponent is exact.
LOG2_HIGH = 355 / 512
LOG2_LOW = math.log(2) - LOG2_HIGH
MANTISSA_BITS, EXPONENT_BIAS = 23, 127
# Adding this rounds to an integer, and leaves that integer plus the bias in the low bits.
ROUNDER = 1.5 * 2**MANTISSA_BITS + EXPONENT_BIAS


def _polynomial(b: Emitter, x: SSAValue, coefficients: Sequence[float]) -> SSAValue:
    total = b.fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = b.fma(total, x, coefficient)
    return total


def _exp_parts(b: Emitter, x: SSAValue) -> tuple[SSAValue, SSAValue]:
    """exp(x) as m * 2^n. Returns m, and an i32 whose low bits are n plus the exponent's bias."""
    rounded = b.fma(x, 1 / math.log(2), ROUNDER)
    n = b.sub(rounded, ROUNDER)
    r = b.fma(n, -LOG2_LOW, b.fma(n, -LOG2_HIGH, x))
    mantissa = b.add(b.fma(_polynomial(b, r, EXP), b.mul(r, r), r), 1)
    return mantissa, b.apply(arith.BitcastOp, rounded, result=i32)


def _power_of_two(b: Emitter, biased: SSAValue) -> SSAValue:
    return b.apply(arith.BitcastOp, b.apply(arith.ShLIOp, biased, MANTISSA_BITS), result=f32)


def _exp_in_range(b: Emitter, x: SSAValue) -> SSAValue:
    """exp(x) for -87 <= x <= 88, where 2^n is a normal float."""
    mantissa, biased = _exp_parts(b, x)
    return b.mul(mantissa, _power_of_two(b, biased))


def _exp2_of_nonpositive(b: Emitter, x: SSAValue) -> SSAValue:
    # At the lower bound the power of two has no bit set, so all that is smaller gives exactly 0.
    x = b.at_least(x, -EXPONENT_BIAS)
    rounded = b.add(x, ROUNDER)
    mantissa = _polynomial(b, b.sub(x, b.sub(rounded, ROUNDER)), EXP2)
    return b.mul(mantissa, _power_of_two(b, b.apply(arith.BitcastOp, rounded, result=i32)))


def exp_of_nonpositive(b: Emitter, x: SSAValue) -> SSAValue:
    """exp(x) for x <= 0, as in softmax: the largest weight is 1, so only absolute error counts."""
    return _exp2_of_nonpositive(b, b.mul(x, 1 / math.log(2)))


def rough_exp_of_nonpositive(b: Emitter, x: SSAValue) -> SSAValue:
    """Like `exp_of_nonpositive`, with a relative error of 1e-4: enough for bfloat16."""
    x = b.at_least(x, -EXPONENT_BIAS * math.log(2))
    rounded = b.fma(x, 1 / math.log(2), ROUNDER)
    mantissa = _polynomial(b, b.fma(x, 1 / math.log(2), b.sub(ROUNDER, rounded)), ROUGH_EXP2)
    return b.mul(mantissa, _power_of_two(b, b.apply(arith.BitcastOp, rounded, result=i32)))


def exp(b: Emitter, x: SSAValue) -> SSAValue:
    # Lanes that vanish are kept out of the arithmetic: an underflow is very slow on some CPUs.
    vanishes = b.compare("olt", x, -104)
    mantissa, biased = _exp_parts(b, b.select(vanishes, 0, b.at_most(x, 89)))
    # 2^n comes as two factors, so that subnormal results and overflow round as they should.
    twice_biased = b.add(biased, EXPONENT_BIAS)
    half = b.apply(arith.ShRUIOp, twice_biased, 1)
    first, second = _power_of_two(b, half), _power_of_two(b, b.sub(twice_biased, half))
    return b.select(vanishes, 0, b.mul(b.mul(mantissa, first), second))


def erf(b: Emitter, x: SSAValue) -> SSAValue:
    size = b.at_most(b.apply(ops.AbsFOp, x), 4)  # erf(4) rounds to 1
    near = b.fma(size, _polynomial(b, b.mul(size, size), ERF_NEAR_ZERO), size)
    far = b.sub(1, _exp_in_range(b, _polynomial(b, b.sub(size, 1), LOG_ERFC)))
    return b.apply(ops.CopySignOp, b.select(b.compare("ogt", size, 1), far, near), x)


def tanh(b: Emitter, x: SSAValue) -> SSAValue:
    size = b.at_most(b.apply(ops.AbsFOp, x), 10)  # tanh(10) rounds to 1
    square = b.mul(size, size)
    near = b.fma(b.mul(_polynomial(b, square, TANH_NEAR_ZERO), square), size, size)
    far = b.sub(1, b.div(2, b.add(_exp_in_range(b, b.add(size, size)), 1)))
    return b.apply(ops.CopySignOp, b.select(b.compare("ogt", size, 0.625), far, near), x)


def normal_cdf(b: Emitter, x: SSAValue) -> SSAValue:
    """The normal CDF. It is half the work of erf, which needs a second polynomial near 0."""
    tail = _exp2_of_nonpositive(b, _polynomial(b, b.apply(ops.AbsFOp, x), LOG2_TAIL))
    return b.select(b.compare("olt", x, 0), tail, b.sub(1, tail))
