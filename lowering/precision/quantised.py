"""A weight as bytes: `(rows - means) / spreads`, arranged, is about `values * scales[:, None]`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .rewrites import as_float32

LARGEST = 127
# VNNI takes one factor as unsigned, so there the weights have this added.
BIAS = 128
# No scale is smaller, so that its reciprocal is finite.
LEAST_SCALE = 2.0**-126
# Among fewer rows, a mean can be large by chance.
MANY_ROWS = 64


@dataclass(frozen=True)
class Quantised:
    values: np.ndarray
    scales: np.ndarray
    spreads: np.ndarray | None = None
    means: np.ndarray | None = None

    @staticmethod
    def of(
        weight: np.ndarray, may_standardise: bool, arrange: Callable[[np.ndarray], np.ndarray]
    ) -> Quantised | None:
        """None if a weight is not finite.

        An input that all rows weigh alike is in effect a bias. Models give such inputs huge values,
        which would multiply the weights' rounding errors: GPT-2's perplexity rises by a quarter.
        So what the rows share is taken out, and the rest is brought to one size.
        """
        rows, spreads, means = as_float32(weight), None, None
        if may_standardise and len(rows) >= MANY_ROWS:
            with np.errstate(over="ignore", invalid="ignore"):
                mean = rows.mean(0, np.float64).astype(np.float32)
                centred = rows - mean
                spread = np.sqrt(np.square(centred).mean(0, np.float64)).astype(np.float32)
            if (np.abs(mean) > spread).any() and np.isfinite(spread).all():
                spreads, means = spread, mean
                rows = np.divide(centred, spread, out=np.zeros_like(centred), where=spread > 0)
        with np.errstate(over="ignore", invalid="ignore"):
            rows = arrange(rows)
        if not np.isfinite(rows).all():
            return None
        scales = np.maximum(np.maximum(rows.max(1), -rows.min(1)) / LARGEST, LEAST_SCALE)
        return Quantised(np.rint(rows / scales[:, None]).astype(np.int8), scales, spreads, means)


def biased(values: np.ndarray) -> np.ndarray:
    return values.view(np.uint8) ^ np.uint8(BIAS)
