"""The three transforms along one axis, which turn a patch of inputs into a tile of results.

    results = from_points(to_points(patch) * (filter_matrix @ filter))

This is Toom-Cook multiplication, transposed. The points are 0 if the patch's length is even, pairs
p and -p, and infinity, in that order. Each pair shares its even and its odd powers, which halves
the work.
"""

from collections.abc import Sequence

import numpy as np
from numpy.polynomial.polynomial import polyfromroots
from xdsl.ir import SSAValue

from ...to_loops.emitter import Emitter

# By the length of a patch: the taps of its filter.
TAPS = {4: 3, 6: 3, 7: 4}
# Points on both sides of 1 lose fewer digits than the usual 1 and 2, and these have so few bits
# that every coefficient below is exact.
PAIRS = {4: (1.0,), 6: (0.625, 1.5), 7: (0.25, 0.875, 1.75)}


def tile_of(patch: int) -> int:
    """The number of results that a patch gives."""
    return patch - TAPS[patch] + 1


def _has_zero(patch: int) -> bool:
    return patch % 2 == 0


def _finite_points(patch: int) -> list[float]:
    return [*[0.0] * _has_zero(patch), *(point for p in PAIRS[patch] for point in (p, -p))]


def _vanishing(patch: int, except_at: Sequence[float]) -> np.ndarray:
    """The coefficients of the polynomial whose roots are the finite points not in `except_at`."""
    return polyfromroots([point for point in _finite_points(patch) if point not in except_at])


def filter_matrix(patch: int) -> np.ndarray:
    rows = [
        p ** np.arange(TAPS[patch]) / np.polyval(_vanishing(patch, [p])[::-1], p)
        for p in _finite_points(patch)
    ]
    return np.array([*rows, np.eye(TAPS[patch])[-1]])


def tap_sources(patch: int) -> list[list[tuple[int, float]]]:
    """For each tap, points of the transformed filter and the factors that give the tap back.

    Of three taps, the points 0 and infinity hold the outer ones, and a pair differs by the middle
    one. Each of four taps takes all the points.
    """
    matrix = filter_matrix(patch)
    if not _has_zero(patch):
        scales = 1 / np.abs(matrix).max(1)
        inverse = np.linalg.pinv(matrix * scales[:, None]) * scales
        return [list(enumerate(factors)) for factors in inverse.tolist()]
    first, middle = 1 / matrix[0, 0], 0.5 / matrix[1, 1]
    return [[(0, first), (0, 0)], [(1, middle), (2, -middle)], [(patch - 1, 1), (patch - 1, 0)]]


def to_points(b: Emitter, patch: Sequence[SSAValue]) -> list[SSAValue]:
    n = len(patch)
    values = [_combine(b, _vanishing(n, [0]), patch)] if _has_zero(n) else []
    for p in PAIRS[n]:
        shared = _vanishing(n, [p, -p])  # times x + p, or x - p
        even, odd = _combine(b, shared, patch[1:]), _combine(b, shared, patch)
        values += [_combine(b, [sign * p, 1], [odd, even]) for sign in (1, -1)]
    return [*values, _combine(b, _vanishing(n, []), patch)]


def from_points(b: Emitter, values: Sequence[SSAValue]) -> list[SSAValue]:
    n, last = len(values), tile_of(len(values)) - 1
    at_zero, paired = values[: _has_zero(n)], values[_has_zero(n) : -1]
    pairs = list(zip(paired[::2], paired[1::2], strict=True))
    parts = [b.add(*pair) for pair in pairs], [b.sub(*pair) for pair in pairs]
    return [
        _combine(
            b,
            [*(p**power for p in PAIRS[n]), *[power == 0] * len(at_zero), power == last],
            [*parts[power % 2], *at_zero, values[-1]],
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
