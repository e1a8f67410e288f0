"""Derives the polynomials that stand for functions, in decimal arithmetic of high precision."""

import math
from collections.abc import Callable
from decimal import Context, Decimal, localcontext
from functools import cache
from itertools import count
from typing import TypeAlias

Function: TypeAlias = Callable[[Decimal], Decimal]

PRECISE = Context(prec=80)
# Through this many points, a polynomial is far closer to each of our functions than is needed.
NODES = 56


def series(first: Decimal | int, ratio: Callable[[int], Decimal]) -> Decimal:
    """The sum of the terms from `first`, where term n is `ratio(n)` times the one before."""
    with localcontext(PRECISE):
        total = term = Decimal(first)
        for n in count(1):
            term *= ratio(n)
            if total + term == total:
                break
            total += term
        return total


PI = series(2, lambda n: Decimal(n) / (2 * n + 1))


@cache
def fit(
    function: Function, low: float, high: float, bits: int, origin: float = 0
) -> tuple[Decimal, ...]:
    """The shortest polynomial in x - `origin` that has `bits` correct bits from `low` to `high`.

    It is close to the minimax one: an interpolant, shortened by Chebyshev economisation.
    """
    with localcontext(PRECISE):
        middle, radius = Decimal(high + low) / 2, Decimal(high - low) / 2
        # Rounded, so that no coefficient depends on the C library's cosine.
        nodes = [Decimal(f"{math.cos(math.pi * (n + 0.5) / NODES):.6f}") for n in range(NODES)]
        values = [function(middle + radius * node) for node in nodes]
        tolerance = min(map(abs, values)) / 2**bits
        short = _economised(_interpolant(nodes, values), tolerance)
        scaled = [coefficient / radius**n for n, coefficient in enumerate(short)]
        return tuple(_expanded(scaled, [middle - Decimal(origin)] * len(scaled)))


def _interpolant(nodes: list[Decimal], values: list[Decimal]) -> list[Decimal]:
    """The polynomial through some points, by Newton's divided differences."""
    leading = []
    for gap in range(1, len(nodes) + 1):
        leading.append(values[0])
        steps = range(len(values) - 1)
        values = [(values[n + 1] - values[n]) / (nodes[n + gap] - nodes[n]) for n in steps]
    return _expanded(leading, nodes)


def _expanded(nested: list[Decimal], roots: list[Decimal]) -> list[Decimal]:
    """c0 + (x - r0) * (c1 + (x - r1) * ...) in powers of x."""
    total: list[Decimal] = []
    for constant, root in zip(reversed(nested), reversed(roots), strict=True):
        total = [a - root * b for a, b in zip([constant, *total], [*total, 0], strict=True)]
    return total


def _economised(polynomial: list[Decimal], tolerance: Decimal) -> list[Decimal]:
    """Cancels the highest terms by Chebyshev polynomials, which are at most 1 from -1 to 1."""
    while True:
        *lower, top = _chebyshev(len(polynomial) - 1)
        multiple = polynomial[-1] / top
        if (tolerance := tolerance - abs(multiple)) < 0:
            return polynomial
        polynomial = [a - multiple * b for a, b in zip(polynomial, lower, strict=False)]


@cache
def _chebyshev(degree: int) -> list[int]:
    if degree < 2:
        return [0] * degree + [1]
    last, earlier = _chebyshev(degree - 1), _chebyshev(degree - 2)
    return [2 * a - b for a, b in zip([0, *last], [*earlier, 0, 0], strict=True)]
