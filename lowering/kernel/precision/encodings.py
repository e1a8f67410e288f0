"""Rounds weights from -127 to 127 to bytes, or to four bits that are expanded to bytes."""

from typing import TypeAlias

import numpy as np

from ....uint4 import UINT4

LARGEST = 127
# So many weights share a step and a low, which adds half a bit to each.
GROUP = 32
LEVELS = 16

Parts: TypeAlias = dict[str, np.ndarray]
"""The arrays that hold a weight, by the ending of their names. The last has the bytes' dtype."""


def to_bytes(rows: np.ndarray, taps: int) -> Parts:
    """Rounds to the nearest, but so that the errors of each window add up to at most a half.

    Neighbouring pixels are alike, so what counts is the error of a window's sum. The weights that
    are nearest to a tie go the other way, as in SQuant (Guo and others, 2022).
    """
    whole = np.rint(windows := rows.reshape(len(rows), taps, -1))
    errors = whole - windows
    excess = np.rint(errors.sum(1, keepdims=True))
    while (sign := np.sign(excess)).any():
        worst = (errors * sign).argmax(1, keepdims=True) == np.arange(taps)[:, None]
        whole, errors, excess = whole - worst * sign, errors - worst * sign, excess - sign
    return {"int8": whole.reshape(rows.shape).astype(np.int8)}


def to_four_bits(rows: np.ndarray, taps: int) -> Parts:
    """Finds a code for each weight, such that `code * step + low` is the byte that stands for it.

    A whole step is as good as any, as in QServe (Lin and others, 2024), and lets the integer sums
    run on through the groups.
    """
    groups = np.ascontiguousarray(rows.reshape(-1, GROUP).T)  # NumPy is slow along short rows
    least, most = groups.min(0), groups.max(0)
    # To cut a little off the two extremes costs less than it gains for all the others.
    steps = np.rint((most - least) / (LEVELS - 0.7)).clip(1, 2 * LARGEST // (LEVELS - 1))
    in_steps, span = groups / steps, (LEVELS - 1) * steps

    def codes(lows: np.ndarray) -> np.ndarray:
        return np.rint(in_steps - lows / steps).clip(0, LEVELS - 1)

    lows = (least + most - span) / 2
    for _ in range(2):
        lows = (in_steps - codes(lows)).mean(0) * steps
    lows = np.rint(lows).clip(-LARGEST, LARGEST - span)
    return {
        "int4": codes(lows).astype(np.uint8).T.reshape(rows.shape).view(UINT4),
        "steps": steps.astype(np.uint8).reshape(len(rows), -1),
        "lows": lows.astype(np.int8).reshape(len(rows), -1),
    }
