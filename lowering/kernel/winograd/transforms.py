"""The three transforms along one axis, for a filter of 3 taps and a tile of 2 or 4 results.

    results = from_points(to_points(patch) * (filter_matrix @ filter))

This is Toom-Cook multiplication, transposed. The points are 0, pairs p and -p, and infinity, in
that order. Each pair shares its even and its odd powers, which halves the work.
"""

from collections.abc import Sequence

import numpy as np
from numpy.polynomial.polynomial import polyfromroots
from xdsl.ir import SSAValue

from ...to_loops.emitter import Emitter

TAPS = 3
# By the length of a patch. Points on both sides of 1 lose fewer digits than the usual 1 and 2, and
# these have so few bits that every coefficient below is exact.
PAIRS = {4: (1.0,), 6: (0.625, 1.5)}


def _finite_points(patch: int) -> list[float]:
    return [0.0, *(point for p in PAIRS[patch] for point in (p, -p))]


def _vanishing(patch: int, except_at: Sequence[float]) -> np.ndarray:
    """The coefficients of the polynomial whose roots are the finite points not in `except_at`."""
    return polyfromroots([point for point in _finite_points(patch) if point not in except_at])


def filter_matrix(patch: int) -> np.ndarray:
    rows = [
        p ** np.arange(TAPS) / np.polyval(_vanishing(patch, [p])[::-1], p)
        for p in _finite_points(patch)
    ]
    return np.array([*rows, np.eye(TAPS)[-1]])


def tap_sources(patch: int) -> list[tuple[tuple[int, float], tuple[int, float]]]:
    """For each tap, two points of the transformed filter and the factors that give the tap back.

    The points 0 and infinity hold the outer taps. A pair differs by the middle one.
    """
    matrix = filter_matrix(patch)
    first, middle = 1 / matrix[0, 0], 0.5 / matrix[1, 1]
    return [((0, first), (0, 0)), ((1, middle), (2, -middle)), ((patch - 1, 1), (patch - 1, 0))]


def to_points(b: Emitter, patch: Sequence[SSAValue]) -> list[SSAValue]:
    n = len(patch)
    values = [_combine(b, _vanishing(n, [0]), patch)]
    for p in PAIRS[n]:
        shared = _vanishing(n, [p, -p])  # times x + p, or x - p
        even, odd = _combine(b, shared, patch[1:]), _combine(b, shared, patch)
        values += [_combine(b, [sign * p, 1], [odd, even]) for sign in (1, -1)]
    return [*values, _combine(b, _vanishing(n, []), patch)]


def from_points(b: Emitter, values: Sequence[SSAValue]) -> list[SSAValue]:
    at_zero, *paired, at_infinity = values
    pairs, last = list(zip(paired[::2], paired[1::2], strict=True)), len(values) - TAPS
    parts = [b.add(*pair) for pair in pairs], [b.sub(*pair) for pair in pairs]
    return [
        _combine(
            b,
            [*(p**power for p in PAIRS[len(values)]), power == 0, power == last],
            [*parts[power % 2], at_zero, at_infinity],
        )
        for power in range(last + 1)
    ]


def _combine(
    b: Emitter, coefficients: Sequence[float] | np.ndarray, values: Sequence[SSAValue]
) -> SSAValue:
    """Emits a linear combination of `values`, starting from a term that needs no multiplication."""
    terms = [(float(c), value) for c, value in zip(coefficients, values, strict=False) if c]
    (scale, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if scale == 1 else b.mul(total, scale)
    for scale, value in rest:
        total = b.add(value, total) if scale == 1 else b.fma(value, scale, total)
    return total
