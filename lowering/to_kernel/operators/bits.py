"""Operators that depend on how a number is stored."""

import math
from functools import reduce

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


def _next_after(x: Scalar, y: Scalar) -> Scalar:
    """Neighbouring floats of one sign have neighbouring bits."""
    bits = abs(x).reinterpreted(x.dtype.as_integer)
    grows = x.equals(0) | (y > x).equals(x > 0)
    size = grows.select(bits + 1, bits - 1).reinterpreted(x.dtype)
    moved = size.apply(ops.CopySignOp, x.select(x, y))
    return (x.is_nan | y.is_nan).select(x + y, x.equals(y).select(y, moved))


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
    def exponent(*i: Expr) -> Scalar:
        found = input[i].to(DType.f64).libm("logb") + 1
        return (abs(found) < math.inf).select(found, 0)

    exponents = b.map(input.shape, exponent, DType.f64)
    return [
        b.define(lambda *i: _times_power_of_two(input[i].to(DType.f64), -exponents[i])),
        exponents,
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
