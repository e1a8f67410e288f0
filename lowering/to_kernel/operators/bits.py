"""Operators that depend on how a number is stored."""

import math
from functools import reduce

import numpy as np
from xdsl.dialects import math as ops

from ....dialects.aten.call import AtenOp
from ....dialects.index import Expr
from ....dialects.tensor import DType
from ..builder import KernelBuilder, Tensor
from ..scalar import Scalar
from .table import binary, lowers


def _is_too_far(distance: Scalar) -> Scalar:
    return (distance < 0) | (distance >= distance.dtype.bits)


def _shift_left(x: Scalar, distance: Scalar) -> Scalar:
    return _is_too_far(distance).select(0, x << (distance & (x.dtype.bits - 1)))


def _shift_right(x: Scalar, distance: Scalar) -> Scalar:
    signs = (x < 0).select(x.like(-1), 0)
    return _is_too_far(distance).select(signs, x >> (distance & (x.dtype.bits - 1)))


for name in ("bitwise_left_shift", "__lshift__"):
    binary(name, _shift_left)
for name in ("bitwise_right_shift", "__rshift__"):
    binary(name, _shift_right)


def _of_halves(op: AtenOp) -> str | None:
    return "a half type" if op.result.type.dtype.is_half else None


def _next_after(x: Scalar, towards: Scalar) -> Scalar:
    """The floats of one sign are in the order of their bits, so a neighbour is one integer away."""
    bits = x.reinterpreted(x.dtype.as_integer)
    neighbour = (bits + ((x < towards) ^ (x > 0)).select(bits.like(-1), 1)).reinterpreted(x.dtype)
    least = bits.like(1).reinterpreted(x.dtype).apply(ops.CopySignOp, towards)
    stepped = x.equals(towards).select(towards, x.equals(0).select(least, neighbour))
    return (x.is_nan | towards.is_nan).select(x + towards, stepped)


binary("nextafter", _next_after, refusal=_of_halves)


def _times_power_of_two(x: Scalar, exponent: Scalar) -> Scalar:
    """`x * 2 ** exponent`, in two steps, since the power itself may be out of range."""
    half = (exponent * 0.5).clamped(-1000, 1000).apply(ops.FloorOp)
    return x * half.apply(ops.Exp2Op) * (exponent - half).apply(ops.Exp2Op)


@lowers("ldexp")
def ldexp(b: KernelBuilder, input: Tensor, other: Tensor) -> Tensor:
    return b.define(
        lambda *i: _times_power_of_two(*(b.operand(x, i, DType.f64) for x in (input, other)))
    )


@lowers("frexp")
def frexp(b: KernelBuilder, input: Tensor) -> list[Tensor]:
    """Takes the exponent out of the bits. A subnormal number is first scaled to a normal one."""
    dtype = input.dtype.computed
    format = np.finfo(dtype.numpy)
    digits, field, half = format.nmant, (1 << format.nexp) - 1, format.maxexp - 2

    def parts(*i: Expr) -> tuple[Scalar, Scalar]:
        x = input[i].to(dtype)
        is_subnormal = abs(x) < float(format.smallest_normal)
        bits = is_subnormal.select(x * 2.0**digits, x).reinterpreted(dtype.as_integer)
        exponent = (bits >> digits & field) - is_subnormal.select(bits.like(half + digits), half)
        fraction = (bits & ~(field << digits) | half << digits).reinterpreted(dtype)
        has_parts = (abs(x) > 0) & (abs(x) < math.inf)
        return has_parts.select(fraction, x), has_parts.select(exponent, 0)

    return [
        b.define(lambda *i: parts(*i)[0]),
        b.map(input.shape, lambda *i: parts(*i)[1], DType.i32),
    ]


@lowers("view.dtype")
def reinterpret(b: KernelBuilder, input: Tensor) -> Tensor:
    """Bitcast to the result's dtype, little-endian. Another width resizes the last axis."""
    old, new = input.dtype, b.result.dtype

    def bits(*i: Expr) -> Scalar:
        return input[i].reinterpreted(old.as_integer)

    def element(*i: Expr) -> Scalar:
        if new.bits == old.bits:
            return bits(*i)
        if new.bits < old.bits:
            whole, part = divmod(i[-1], old.bits // new.bits)
            return (bits(*i[:-1], whole) >> b.integer(part * new.bits)).to(new.as_integer)
        count, mask = new.bits // old.bits, (1 << old.bits) - 1
        parts = (bits(*i[:-1], i[-1] * count + n).to(new.as_integer) & mask for n in range(count))
        return reduce(Scalar.__or__, (part << n * old.bits for n, part in enumerate(parts)))

    return b.define(lambda *i: element(*i).reinterpreted(new))
