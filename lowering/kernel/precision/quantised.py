"""Quantises weights: `(rows - means) / spreads`, arranged, is about `values * scales[:, None]`."""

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
# Equalising takes a pass over the input, so it waits for a channel this far below the usual size.
UNLIKE = 4


@dataclass(frozen=True)
class Quantised:
    values: np.ndarray
    scales: np.ndarray
    spreads: np.ndarray | None = None
    means: np.ndarray | None = None

    @staticmethod
    def of(
        weight: np.ndarray,
        channels: int,
        may_standardise: bool,
        arrange: Callable[[np.ndarray], np.ndarray],
    ) -> Quantised | None:
        """Quantises a weight, or gives None if it is not finite. A row has `channels` per tap.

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
            if spreads is None and (spreads := _unlike_sizes(rows, channels)) is not None:
                divisors = np.where(spreads > 0, spreads, np.float32(1))
                rows = (rows.reshape(-1, channels) / divisors).reshape(rows.shape)
            rows = arrange(rows)
        if not np.isfinite(rows).all():
            return None
        scales = np.maximum(_largest(rows) / LARGEST, LEAST_SCALE)
        return Quantised(np.rint(rows / scales[:, None]).astype(np.int8), scales, spreads, means)


def _largest(rows: np.ndarray) -> np.ndarray:
    """Each row's largest magnitude, without the copy that `abs` would make."""
    return np.maximum(rows.max(1), -rows.min(1))


def _unlike_sizes(rows: np.ndarray, channels: int) -> np.ndarray | None:
    """The size of each input channel's weights, if some are far smaller than the others.

    Small weights may stand for large inputs, as after a folded BatchNorm. Then the weights would
    round to 0, and their inputs would round all others to 0. With these sizes moved from the
    weights into the input, each channel is as large as its share of the results, whatever the data.
    """
    even = (rows / np.maximum(_largest(rows), LEAST_SCALE)[:, None]).reshape(-1, channels)
    sizes = np.abs(even, out=even).mean(0)
    live = sizes[sizes > 0]
    if not live.size or UNLIKE * live.min() >= np.sqrt(np.square(live).mean()):
        return None if sizes.all() else np.sign(sizes)
    # Powers of two round nothing, and leave the channels of the usual size as they are.
    with np.errstate(divide="ignore"):
        exponents = np.rint(np.log2(sizes) - np.log2(np.median(live)))
    return np.exp2(exponents - exponents.max())


def biased(values: np.ndarray) -> np.ndarray:
    return values.view(np.uint8) ^ np.uint8(BIAS)
