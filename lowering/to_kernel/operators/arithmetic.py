"""Division with rounding, remainders and powers, with PyTorch's signs and special cases."""

from collections.abc import Callable
from functools import partial

from xdsl.dialects import math as ops

from ....dialects.aten.call import Number
from ....dialects.index import Expr
from ....dialects.tensor import DType
from ..builder import KernelBuilder, Tensor
from ..scalar import Scalar
from .table import binary, lowers, pointwise


def fmod(x: Scalar, y: Scalar) -> Scalar:
    """The remainder with the sign of `x`."""
    return x.libm("fmod", y) if x.dtype.is_float else x - x.quotient(y) * y


def _rounds_up(rest: Scalar, y: Scalar) -> Scalar:
    """Whether the quotient that left `rest` was negative, and so was rounded up."""
    return rest.compare("ne", 0) & ((rest < 0) ^ (y < 0))


def remainder(x: Scalar, y: Scalar) -> Scalar:
    """The remainder with the sign of `y`."""
    rest = fmod(x, y)
    return _rounds_up(rest, y).select(rest + y, rest)


def floor_divide(x: Scalar, y: Scalar) -> Scalar:
    rest = fmod(x, y)
    if not x.dtype.is_float:
        return x.quotient(y) - _rounds_up(rest, y)
    # x / y may round up to a whole number that is too large. This is one already, nearly.
    nearly = (x - rest) / y - _rounds_up(rest, y)
    whole = nearly.apply(ops.FloorOp)
    whole += nearly - whole > 0.5
    return y.equals(0).select(
        x / y, nearly.equals(0).select(nearly.apply(ops.CopySignOp, x / y), whole)
    )


def divide(input: Scalar, other: Scalar, rounding_mode: str | None) -> Scalar:
    if rounding_mode is None:
        return input / other
    if rounding_mode == "floor":
        return floor_divide(input, other)
    if not input.dtype.is_float:
        return input.quotient(other)
    return (input / other).to(other.dtype).apply(ops.TruncOp)


binary("fmod", fmod, divisor="other")
binary("remainder", remainder, divisor="other")
for overload in ("Tensor_mode", "Scalar_mode"):
    pointwise(f"div.{overload}", unrounded="other", divisor="other")(divide)


@lowers("gcd")
def gcd(b: KernelBuilder, input: Tensor, other: Tensor) -> Tensor:
    def euclid(_: Expr, __: Tensor, x: Tensor, y: Tensor) -> list[Tensor]:
        following = b.define(lambda *i: y[i].select(fmod(x[i], y[i]), 0))
        is_left = partial(b.reduce, "max", y.shape, lambda *i: following[i].to(DType.bool))
        return [b.map([], is_left), b.define(lambda *i: y[i].select(y[i], x[i])), following]

    sizes = [b.define(lambda *i: abs(b.operand(x, i, b.result.dtype))) for x in (input, other)]
    return b.repeat(None, [b.fill([], 1, DType.bool), *sizes], euclid)[1]


@lowers("lcm")
def lcm(b: KernelBuilder, input: Tensor, other: Tensor) -> Tensor:
    divisor, dtype = gcd(b, input, other), b.result.dtype
    wide = dtype if dtype is DType.i64 else DType.i32  # as C computes it

    def element(*i: Expr) -> Scalar:
        x, y = (b.operand(side, i, dtype).to(wide) for side in (input, other))
        return abs(x.quotient(divisor[i]) * y)

    return b.define(element)


# PyTorch takes the same short cuts, so these also round as it does.
_POWERS: dict[float, Callable[[Scalar], Scalar]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.apply(ops.SqrtOp),
    -0.5: lambda x: 1 / x.apply(ops.SqrtOp),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def _integer_power(base: Scalar, exponent: Scalar, bits: int) -> Scalar:
    power, square = base.like(1), base
    for bit in range(bits):
        power, square = (exponent & (1 << bit)).select(power * square, power), square * square
    return ((exponent < 0) & abs(base).compare("ne", 1)).select(0, power)


@lowers("pow")
def power(b: KernelBuilder, input: Tensor | Number, exponent: Tensor | Number) -> Tensor:
    dtype = b.result.dtype

    def element(*i: Expr) -> Scalar:
        base = b.operand(input, i, dtype)
        takes_roots = dtype is not DType.f16  # where PyTorch gives inf for (-inf) ** 0.5
        if isinstance(exponent, int | float) and exponent in _POWERS:
            if takes_roots or exponent % 1 == 0:
                return _POWERS[exponent](base)
        if dtype.is_float:
            return base.apply(ops.PowFOp, b.operand(exponent, i, dtype))
        if isinstance(exponent, int):
            return _integer_power(base, b.integer(exponent), exponent.bit_length())
        return _integer_power(base, b.operand(exponent, i, dtype), dtype.bits)

    return b.define(element)
