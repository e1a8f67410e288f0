"""Special functions. They are computed in float64, so that their many steps lose nothing."""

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


def in_float64(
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


def polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.apply(ops.FmaOp, x, coefficient)
    return total


# The error function


def _erfcx(b: KernelBuilder, x: Scalar) -> Scalar:
    series = [math.prod(range(1, 2 * n, 2)) for n in range(8)]
    far = polynomial(-0.5 / (x * x), series) / (x * math.sqrt(math.pi))
    return (x > 25).select(far, _exp(x * x) * x.libm("erfc"))


def _inverse_erf(y: Scalar, tail: Scalar, steps: int) -> Scalar:
    """`erfinv(y)`, by Halley's method from Hastings' approximation.

    `tail` is 1 - |y|, without its rounding error. Each step triples the correct digits.
    """
    t = (-2 * (tail * 0.5).apply(ops.LogOp)).apply(ops.SqrtOp)
    excess = polynomial(t, (2.515517, 0.802853, 0.010328))
    x = (t - excess / polynomial(t, (1, 1.432788, 0.189269, 0.001308))) * math.sqrt(0.5)
    x = (abs(y) < 0.01).select(abs(y) * (math.sqrt(math.pi) / 2), x)
    for _ in range(steps):
        miss = (tail > 0.5).select(x.apply(ops.ErfOp) - abs(y), tail - x.libm("erfc"))
        step = miss * _exp(x * x * 0.5) * _exp(x * x * 0.5) * (math.sqrt(math.pi) / 2)
        x -= step / (1 + x * step)
    return tail.equals(0).select(math.inf, x).apply(ops.CopySignOp, y)


def _ndtri(b: KernelBuilder, p: Scalar) -> Scalar:
    steps = 2 if b.result.dtype is F64 else 1
    return _inverse_erf(2 * p - 1, 2 * p.minimum(1 - p), steps) * math.sqrt(2)


in_float64(_erfcx, "special_erfcx")
in_float64(_ndtri, "special_ndtri")


# The gamma function


def _is_whole(x: Scalar) -> Scalar:
    return x.equals(x.apply(ops.FloorOp))


def _digamma(b: KernelBuilder, x: Scalar) -> Scalar:
    near = (x < 0).select(1 - x, x)
    far = near + TERMS
    series = [0, *(number / (2 * n) for n, number in enumerate(BERNOULLI, 1))]
    value = far.apply(ops.LogOp) - 0.5 / far - polynomial(1 / (far * far), series)
    value -= sum(1 / (near + k) for k in reversed(range(TERMS)))
    reflected = value - math.pi / ((x - x.apply(ops.TruncOp)) * math.pi).apply(ops.TanOp)
    below = _is_whole(x).select(math.nan, reflected)
    return x.equals(0).select(-1 / x, (x < 0).select(below, value))


def _zeta_tail(s: Scalar, far: Scalar) -> Scalar:
    """The zeta series from `far` on, over its first term."""
    rest, factor, inverse_square = far / (s - 1) + 0.5, s / far, 1 / (far * far)
    for n, number in enumerate(BERNOULLI, 1):
        rest += factor * (number / math.factorial(2 * n))
        factor *= (s + (2 * n - 1)) * (s + 2 * n) * inverse_square
    return rest


def _zeta_of_positive(b: KernelBuilder, s: Scalar, q: Scalar) -> Scalar:
    power = (q + TERMS).apply(ops.PowFOp, -s)
    first = b.sum([TERMS], lambda k: (q + b.scalar(k, F64)).apply(ops.PowFOp, -s), F64)
    return first + power.equals(0).select(0, _zeta_tail(s, q + TERMS) * power)


def _trigamma_of_positive(q: Scalar) -> Scalar:
    """zeta(2, q), which needs no powers."""
    far = q + TERMS
    tail = far.equals(math.inf).select(0, _zeta_tail(q.like(2), far) / far / far)
    return sum((1 / ((q + k) * (q + k)) for k in reversed(range(TERMS))), tail)


def _zeta(b: KernelBuilder, s: Scalar, q: Scalar) -> Scalar:
    """The Hurwitz zeta function.

    The terms at negative points are a difference of two series at positive ones.
    """
    zeta, start = partial(_zeta_of_positive, b, s), (q > 0).select(q, q - q.apply(ops.FloorOp))
    negative = s.like(-1).apply(ops.PowFOp, s) * (zeta(1 - start) - zeta(1 - q))
    value = zeta(start) + (q > 0).select(q - q, negative)  # PyTorch gives NaN at infinity
    is_pole = s.equals(1) | ((q <= 0) & _is_whole(q))
    return (s < 1).select(math.nan, is_pole.select(math.inf, value))


in_float64(_digamma, "digamma")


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
            series = _trigamma_of_positive(x.maximum(1 - x))
            return (x < 0.5).select(math.pi**2 / (sine * sine) - series, series)
        return _zeta(b, x.like(n + 1), x) * _exp(x.like(math.lgamma(n + 1))) * (-1) ** (n + 1)

    return b.define(element)
