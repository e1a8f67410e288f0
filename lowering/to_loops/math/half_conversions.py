"""Conversions between float32 and the half types, in integer arithmetic that every CPU has.

Narrowing rounds to the nearest, and ties to even.
"""

from xdsl.dialects import arith
from xdsl.dialects import math as ops
from xdsl.dialects.builtin import bf16, f16, f32, i16, i32
from xdsl.ir import Attribute, SSAValue

from ....bfloat16 import QUIET_NAN
from ..emitter import Emitter

# float16 has this many fewer mantissa bits than float32, and an exponent bias this much smaller.
F16_DROPPED_BITS, F16_REBIAS = 13, 127 - 15
F16_SIGN, F16_INFINITY, F16_NAN = 0x8000, 0x7C00, 0x7E00


def _bits_of_half(b: Emitter, x: SSAValue) -> SSAValue:
    return b.apply(arith.ExtUIOp, b.apply(arith.BitcastOp, x, result=i16), result=i32)


def _half_of_bits(b: Emitter, bits: SSAValue, type: Attribute) -> SSAValue:
    return b.apply(arith.BitcastOp, b.apply(arith.TruncIOp, bits, result=i16), result=type)


def _bits(b: Emitter, x: SSAValue) -> SSAValue:
    return b.apply(arith.BitcastOp, x, result=i32)


def _float(b: Emitter, bits: SSAValue) -> SSAValue:
    return b.apply(arith.BitcastOp, bits, result=f32)


def _drop_bits(b: Emitter, bits: SSAValue, count: int) -> SSAValue:
    is_odd = b.apply(arith.AndIOp, b.apply(arith.ShRUIOp, bits, count), 1)
    return b.apply(arith.ShRUIOp, b.add(b.add(bits, 2 ** (count - 1) - 1), is_odd), count)


def widen_bf16(b: Emitter, x: SSAValue) -> SSAValue:
    return _float(b, b.apply(arith.ShLIOp, _bits_of_half(b, x), 16))


def narrow_bf16(b: Emitter, x: SSAValue) -> SSAValue:
    bits = b.select(b.compare("uno", x, x), QUIET_NAN, _drop_bits(b, _bits(b, x), 16))
    return _half_of_bits(b, bits, bf16)


def widen_f16(b: Emitter, x: SSAValue) -> SSAValue:
    bits = _bits_of_half(b, x)
    size = b.apply(arith.AndIOp, bits, F16_SIGN - 1)
    shifted = b.apply(arith.ShLIOp, size, F16_DROPPED_BITS)
    finite = _bits(b, b.mul(_float(b, shifted), 2.0**F16_REBIAS))  # this normalises subnormals
    special = b.apply(arith.OrIOp, shifted, 0xFF << 23)
    magnitude = b.select(b.compare("uge", size, F16_INFINITY), special, finite)
    sign = b.apply(arith.ShLIOp, b.apply(arith.AndIOp, bits, F16_SIGN), 16)
    return _float(b, b.apply(arith.OrIOp, magnitude, sign))


def narrow_f16(b: Emitter, x: SSAValue) -> SSAValue:
    size = b.apply(ops.AbsFOp, x)
    normal = _drop_bits(b, b.sub(_bits(b, size), F16_REBIAS << 23), F16_DROPPED_BITS)
    # From 0.5 up, float32 has the spacing of float16's subnormals. So adding 0.5 rounds to them.
    subnormal = b.apply(arith.AndIOp, _bits(b, b.add(size, 0.5)), F16_SIGN - 1)
    clamped = b.apply(arith.MinUIOp, normal, F16_INFINITY)
    number = b.select(b.compare("olt", size, 2.0**-14), subnormal, clamped)
    magnitude = b.select(b.compare("uno", x, x), F16_NAN, number)
    sign = b.apply(arith.AndIOp, b.apply(arith.ShRUIOp, _bits(b, x), 16), F16_SIGN)
    return _half_of_bits(b, b.apply(arith.OrIOp, magnitude, sign), f16)
