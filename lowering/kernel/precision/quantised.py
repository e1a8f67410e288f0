"""Quantises a weight: `(rows - means) / spreads`, arranged, is about `bytes * scales[:, None]`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ....dialects.tensor import LEAST_SCALE
from .encodings import LARGEST, Parts
from .rewrites import as_float32

# Among fewer rows, a mean can be large by chance.
MANY_ROWS = 64
# Both are shares of the root mean square over the channels. An input counts as at least so large,
# since an example may leave a channel silent that others use.
SMALL_WEIGHTS, SMALLEST_INPUT = 0.25, 0.3
# A weight is converted in pieces of so many numbers, which stay in the cache and take no memory.
PIECE = 1 << 16


@dataclass(frozen=True)
class Quantised:
    parts: Parts
    scales: np.ndarray
    spreads: np.ndarray
    means: np.ndarray | None

    @staticmethod
    def of(
        weight: np.ndarray,
        input_sizes: np.ndarray,
        may_centre: bool,
        arrange: Callable[[np.ndarray], np.ndarray],
        encode: Callable[[np.ndarray, int], Parts],
    ) -> Quantised | None:
        """Quantises a weight, or gives None if it is not finite.

        For each of its taps, a row has a number for each input channel.
        """
        taps, pieces, scales = weight.shape[1] // len(input_sizes), list[Parts](), []
        with np.errstate(over="ignore", invalid="ignore"):
            means = _shared_by_all_rows(weight) if may_centre else None
            spreads = spreads_for(_weight_sizes(weight, means, taps), input_sizes)
            divisors = np.tile(np.where(spreads == 0, np.float32(1), spreads), taps)
            for rows in (arrange(x / divisors) for x in _pieces(weight, means)):
                if not np.isfinite(largest := np.abs(rows).max(1, keepdims=True)).all():
                    return None
                scales.append(np.maximum(largest / LARGEST, LEAST_SCALE))
                pieces.append(encode((rows / scales[-1]).clip(-LARGEST, LARGEST), taps))
        parts = {name: np.concatenate([x[name] for x in pieces]) for name in pieces[0]}
        return Quantised(parts, np.concatenate(scales)[:, 0], spreads, means)


def spreads_for(weight_sizes: np.ndarray, input_sizes: np.ndarray) -> np.ndarray:
    """The factor that moves from each channel's weights into its input, so that both round well.

    The rounding of each factor is multiplied by the other, which costs least if they are equally
    large, as in SmoothQuant (Xiao and others, 2023). Small weights are taken to stand for large
    inputs, as after a folded BatchNorm, even if the example has none. If that is wrong, such a
    channel adds no more error than any other. Weights of 0 silence their input.
    """
    weights = _relative(weight_sizes)
    shrunk = np.minimum(weights / SMALL_WEIGHTS, 1)
    inputs = np.hypot(_relative(input_sizes * shrunk), SMALLEST_INPUT)
    spreads = shrunk * np.sqrt(np.maximum(weights, SMALL_WEIGHTS) / inputs)
    return (spreads / (spreads.max() or 1)).astype(np.float32)  # so that no input overflows


def _relative(sizes: np.ndarray) -> np.ndarray:
    return sizes / (np.sqrt(np.square(sizes).mean()) or 1)


def _pieces(weight: np.ndarray, means: np.ndarray | None = None) -> Iterator[np.ndarray]:
    for rows in np.array_split(weight, min(-(-weight.size // PIECE), len(weight))):
        yield as_float32(rows) if means is None else as_float32(rows) - means


def _weight_sizes(weight: np.ndarray, means: np.ndarray | None, taps: int) -> np.ndarray:
    """The root of the sum of squares for each input channel, once all rows have one size."""
    squares = np.zeros(weight.shape[1])
    for rows in _pieces(weight, means):
        even = rows / np.maximum(np.abs(rows).max(1, keepdims=True), LEAST_SCALE)
        squares += np.einsum("ij,ij->j", even, even, dtype=np.float64)
    return np.sqrt(squares.reshape(taps, -1).sum(0))


def _shared_by_all_rows(weight: np.ndarray) -> np.ndarray | None:
    """The mean of the rows, if there is an input that they all weigh alike.

    Such an input is in effect a bias. Models give it huge values, which would multiply the weights'
    rounding errors: GPT-2's perplexity rises by a quarter.
    """
    if len(weight) < MANY_ROWS:
        return None
    means = as_float32(np.sum([x.sum(0, np.float64) for x in _pieces(weight)], 0) / len(weight))
    variances = sum(np.einsum("ij,ij->j", x, x) for x in _pieces(weight, means)) / len(weight)
    return means if (np.square(means) > variances).any() else None
