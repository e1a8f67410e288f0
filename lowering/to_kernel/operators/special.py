"""Special functions. They are computed in float64, for accuracy and not for speed."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from xdsl.dialects import math as ops

from ....dialects.aten.call import Number
from ....dialects.index import Expr
from ....dialects.tensor import DType
from ..builder import KernelBuilder, Tensor
from ..scalar import Scalar
from .table import lowers

F64 = DType.f64
# The Bernoulli numbers B2, B4, ..., for the Euler-Maclaurin formula.
BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510
# After this many terms of a series, that formula gives the rest to float64's precision.
TERMS = 12


def _special(
    formula: Callable[[KernelBuilder, Scalar], Scalar], name: str, of: str = "input"
) -> None:
    """Register `formula` as the lowering of `name`. `of` is PyTorch's name for its parameter."""

    def of_input(b: KernelBuilder, input: Tensor) -> Tensor:
        return b.define(lambda *i: formula(b, input[i].to(b.result.dtype).to(F64)))

    def of_x(b: KernelBuilder, x: Tensor) -> Tensor:
        return of_input(b, x)

    lowers(name)(of_input if of == "input" else of_x)


def _exp(x: Scalar) -> Scalar:
    return x.apply(ops.ExpOp)


def _polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _integral(b: KernelBuilder, end: Scalar, points: int, f: Callable[[Scalar], Scalar]) -> Scalar:
    """The integral of `f` from 0 to `end`, by the midpoint rule.

    That converges exponentially for the even functions here.
    """
    step = end / points
    return b.sum([points], lambda k: f((b.scalar(k, F64) + 0.5) * step), F64) * step


# The error function


def _erfcx(b: KernelBuilder, x: Scalar) -> Scalar:
    series = [math.prod(range(1, 2 * n, 2)) for n in range(8)]
    far = _polynomial(-0.5 / (x * x), series) / (x * math.sqrt(math.pi))
    return (x > 25).select(far, _exp(x * x) * x.libm("erfc"))


def _inverse_erf(y: Scalar, tail: Scalar) -> Scalar:
    """`erfinv(y)`, by Halley's method from Hastings' approximation.

    `tail` is 1 - |y|, without its rounding error.
    """
    t = (-2 * (tail * 0.5).apply(ops.LogOp)).apply(ops.SqrtOp)
    excess = _polynomial(t, (2.515517, 0.802853, 0.010328))
    x = (t - excess / _polynomial(t, (1, 1.432788, 0.189269, 0.001308))) * math.sqrt(0.5)
    x = (abs(y) < 0.01).select(abs(y) * (math.sqrt(math.pi) / 2), x)
    for _ in range(2):
        miss = (tail > 0.5).select(x.apply(ops.ErfOp) - abs(y), tail - x.libm("erfc"))
        step = miss * _exp(x * x * 0.5) * _exp(x * x * 0.5) * (math.sqrt(math.pi) / 2)
        x -= step / (1 + x * step)
    return tail.equals(0).select(math.inf, x).apply(ops.CopySignOp, y)


_special(_erfcx, "special_erfcx")
_special(lambda b, p: _inverse_erf(2 * p - 1, 2 * p.minimum(1 - p)) * math.sqrt(2), "special_ndtri")


# The gamma function


def _is_whole(x: Scalar) -> Scalar:
    return x.equals(x.apply(ops.FloorOp))


def _digamma(b: KernelBuilder, x: Scalar) -> Scalar:
    near = (x < 0).select(1 - x, x)
    far = near + TERMS
    series = [0, *(number / (2 * n) for n, number in enumerate(BERNOULLI, 1))]
    value = far.apply(ops.LogOp) - 0.5 / far - _polynomial(1 / (far * far), series)
    value -= b.sum([TERMS], lambda k: 1 / (near + b.scalar(k, F64)), F64)
    reflected = value - math.pi / ((x - x.apply(ops.TruncOp)) * math.pi).apply(ops.TanOp)
    below = _is_whole(x).select(math.nan, reflected)
    return x.equals(0).select(-1 / x, (x < 0).select(below, value))


def _zeta_of_positive(b: KernelBuilder, s: Scalar, q: Scalar) -> Scalar:
    far = q + TERMS
    rest, factor = far / (s - 1) + 0.5, s / far
    for n, number in enumerate(BERNOULLI, 1):
        rest += factor * (number / math.factorial(2 * n))
        factor *= (s + (2 * n - 1)) * (s + 2 * n) / (far * far)
    power = far.apply(ops.PowFOp, -s)
    first = b.sum([TERMS], lambda k: (q + b.scalar(k, F64)).apply(ops.PowFOp, -s), F64)
    return first + power.equals(0).select(0, rest * power)


def _zeta(b: KernelBuilder, s: Scalar, q: Scalar) -> Scalar:
    """The Hurwitz zeta function.

    The terms at negative points are a difference of two series at positive ones.
    """
    zeta, start = partial(_zeta_of_positive, b, s), (q > 0).select(q, q - q.apply(ops.FloorOp))
    negative = s.like(-1).apply(ops.PowFOp, s) * (zeta(1 - start) - zeta(1 - q))
    value = zeta(start) + (q > 0).select(q - q, negative)  # PyTorch gives NaN at infinity
    is_pole = s.equals(1) | ((q <= 0) & _is_whole(q))
    return (s < 1).select(math.nan, is_pole.select(math.inf, value))


_special(_digamma, "digamma")


@lowers("special_zeta")
def zeta(b: KernelBuilder, input: Tensor | Number, other: Tensor | Number) -> Tensor:
    return b.define(
        lambda *i: _zeta(b, *(b.operand(x, i, b.result.dtype).to(F64) for x in (input, other)))
    )


@lowers("polygamma")
def polygamma(b: KernelBuilder, n: int, input: Tensor) -> Tensor:
    def element(*i: Expr) -> Scalar:
        x = input[i].to(F64)
        if n == 0:
            return _digamma(b, x)
        if n == 1:  # near the poles, PyTorch's rounding of the angle decides the last digits
            sine = (x.to(b.result.dtype.computed) * math.pi).to(F64).apply(ops.SinOp)
            series = _zeta_of_positive(b, x.like(2), x.maximum(1 - x))
            return (x < 0.5).select(math.pi**2 / (sine * sine) - series, series)
        return _zeta(b, x.like(n + 1), x) * _exp(x.like(math.lgamma(n + 1))) * (-1) ** (n + 1)

    return b.define(element)


# Bessel functions


def _scaled_bessel_i(order: int, b: KernelBuilder, x: Scalar) -> Scalar:
    size = abs(x)

    def integrand(angle: Scalar) -> Scalar:
        value, sine = _exp(size * (angle.apply(ops.CosOp) - 1)), angle.apply(ops.SinOp)
        return value * sine * sine * size if order else value

    near = _integral(b, x.like(math.pi), 36, integrand) / math.pi
    ratios = [((2 * k - 1) ** 2 - 4 * order) / (8 * k) for k in range(1, 12)]
    series = [math.prod(ratios[:count]) for count in range(12)]
    far = _polynomial(1 / size, series) / (size * math.tau).apply(ops.SqrtOp)
    value = (size > 50).select(far, near)
    return value.apply(ops.CopySignOp, x) if order else value


def _bessel_i(order: int, b: KernelBuilder, x: Scalar) -> Scalar:
    return _scaled_bessel_i(order, b, x) * _exp(abs(x))


def _scaled_bessel_k(order: int, b: KernelBuilder, x: Scalar) -> Scalar:
    def integrand(t: Scalar) -> Scalar:
        half = (t * 0.5).apply(ops.SinhOp)
        return _exp(-2 * x * half * half) * (t * order).apply(ops.CoshOp)

    end = 2 * (22 / x).apply(ops.SqrtOp).apply(ops.AsinhOp)  # there the integrand is exp(-44)
    value = x.equals(math.inf).select(0, _integral(b, end, 160, integrand))
    return x.equals(0).select(math.inf, value)


for order in (0, 1):
    _special(partial(_bessel_i, order), ("i0", "special_i1")[order])
    _special(partial(_bessel_i, order), f"special_modified_bessel_i{order}")
    _special(partial(_scaled_bessel_i, order), f"special_i{order}e")
    _special(partial(_scaled_bessel_k, order), f"special_scaled_modified_bessel_k{order}", of="x")
    _special(
        lambda b, x, order=order: _scaled_bessel_k(order, b, x) * _exp(-x),
        f"special_modified_bessel_k{order}",
    )
for function in ("j0", "j1", "y0", "y1"):
    # x - x, since PyTorch gives NaN at the infinities.
    _special(
        lambda b, x, function=function: x.libm(function) + (x - x), f"special_bessel_{function}"
    )


def _spherical_bessel(b: KernelBuilder, x: Scalar) -> Scalar:
    return x.equals(0).select(1, abs(x).equals(math.inf).select(0, x.apply(ops.SinOp) / x))


_special(_spherical_bessel, "special_spherical_bessel_j0", of="x")
