"""The relative error of an approximate tensor against a reference."""

import math
from dataclasses import dataclass

import numpy as np

from ..analysis.rounding import widened

# So many elements tell a median well enough.
MOST_SAMPLED = 1 << 16


@dataclass(frozen=True)
class Distance:
    largest: float = 0
    """The largest difference over the largest value. For labels, the fraction that differ."""
    typical: float = 0
    """The median difference over the median magnitude, which a few huge values cannot hide."""

    def at_least(self, other: "Distance", share: float) -> "Distance":
        """The larger of each error in `self` and in `other`, with `other` scaled by `share`."""
        return Distance(
            max(self.largest, share * other.largest), max(self.typical, share * other.typical)
        )


def distance(actual: np.ndarray, expected: np.ndarray) -> Distance:
    if actual.shape != expected.shape:
        return Distance(abs(actual.size - expected.size) / max(actual.size, expected.size, 1))
    if expected.dtype.kind in "biu":
        return Distance(float((actual != expected).sum() / max(expected.size, 1)))
    ours, right = widened(actual), widened(expected)
    is_finite = np.isfinite(right)
    if not (moved := is_finite & (ours != right)).any():
        return Distance()
    size = np.abs(right).max(where=is_finite, initial=0)
    ours, right = ours[moved], right[moved]
    if not size or not np.isfinite(ours).all():
        return Distance(math.inf)
    return Distance(float(np.abs(ours - right).max() / size), typical_error(ours, right) or 0)


def typical_error(actual: np.ndarray, expected: np.ndarray) -> float | None:
    """The median difference over the median magnitude. None if `expected` is all zeros or NaNs."""
    actual, expected = np.broadcast_arrays(actual, expected)
    places = slice(None)
    if expected.size > MOST_SAMPLED:
        places = np.random.default_rng(0).integers(expected.size, size=MOST_SAMPLED)
    ours, right = (widened(x.flat[places]) for x in (actual, expected))
    if not (counts := np.isfinite(right) & (right != 0)).any():
        return None
    gaps = np.nan_to_num(np.abs(ours[counts] - right[counts]), nan=math.inf)
    return float(np.median(gaps) / np.median(np.abs(right[counts])))
