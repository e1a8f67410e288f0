"""Short Fourier transforms as straight-line code, on complex numbers in registers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from xdsl.dialects import arith
from xdsl.ir import SSAValue

from ...emitter import Emitter, Operand


@dataclass(frozen=True)
class Complex:
    b: Emitter
    real: SSAValue
    imag: SSAValue

    def __add__(self, other: Complex) -> Complex:
        b = self.b
        return Complex(b, b.add(self.real, other.real), b.add(self.imag, other.imag))

    def __sub__(self, other: Complex) -> Complex:
        b = self.b
        return Complex(b, b.sub(self.real, other.real), b.sub(self.imag, other.imag))

    @property
    def conjugate(self) -> Complex:
        return Complex(self.b, self.real, self.b.apply(arith.NegfOp, self.imag))

    def turned(self, sign: int) -> Complex:
        """This times i, or for a negative sign, times -i."""
        if sign > 0:
            return Complex(self.b, self.b.apply(arith.NegfOp, self.imag), self.real)
        return Complex(self.b, self.imag, self.real).conjugate

    def scaled(self, factor: Operand, plus: Complex | None = None) -> Complex:
        b = self.b
        if plus is None:
            return Complex(b, b.mul(self.real, factor), b.mul(self.imag, factor))
        return Complex(b, b.fma(self.real, factor, plus.real), b.fma(self.imag, factor, plus.imag))

    def rotated(self, cos: Operand, sin: Operand) -> Complex:
        return self.scaled(cos, plus=self.turned(1).scaled(sin))


def butterfly(x: Sequence[Complex], sign: int) -> list[Complex]:
    """The transform of `x`, whose length is odd or a power of two. `sign` is the exponent's."""
    n = len(x)
    if n % 2:
        return _odd_butterfly(x, sign)
    evens, odds = butterfly(x[::2], sign), butterfly(x[1::2], sign)
    for k in range(1, n // 2):
        angle = sign * math.tau * k / n
        is_quarter = 4 * k == n
        odds[k] = odds[k].turned(sign) if is_quarter else odds[k].rotated(*_on_circle(angle))
    pairs = list(zip(evens, odds, strict=True))
    return [even + odd for even, odd in pairs] + [even - odd for even, odd in pairs]


def _odd_butterfly(x: Sequence[Complex], sign: int) -> list[Complex]:
    """Inputs j and n - j share their cosine and their sine, and so do results k and n - k."""
    n, half = len(x), range(1, len(x) // 2 + 1)
    sums, differences = [x[j] + x[-j] for j in half], [x[j] - x[-j] for j in half]
    result = [reduce(Complex.__add__, sums, x[0])] * n
    for k in half:
        even, odd = x[0], None
        for j, total, difference in zip(half, sums, differences, strict=True):
            cos, sin = _on_circle(math.tau * (j * k % n) / n)
            even, odd = total.scaled(cos, plus=even), difference.scaled(sin, plus=odd)
        assert odd is not None
        result[k], result[-k] = even + odd.turned(sign), even - odd.turned(sign)
    return result


def _on_circle(angle: float) -> tuple[float, float]:
    return math.cos(angle), math.sin(angle)
