"""The memory of a key-value cache, into which the compiled step writes."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from ...errors import InputError
from ...runtime.memory import allocate

# A step never fills the cache. That size would need a variant, since a slice is then the whole.
SPARE = 2


class Layout(NamedTuple):
    """The head count, head size and dtype of one layer's keys, or of its values."""

    heads: int
    features: int
    dtype: np.dtype


class Buffers:
    """The buffers of a key-value cache: a [batch, heads, room, features] array for each layout."""

    def __init__(self, layouts: Sequence[Layout], batch: int) -> None:
        self.batch, self.room = batch, 0
        self.arrays = [np.empty((batch, x.heads, 0, x.features), x.dtype) for x in layouts]

    def reserve(self, count: int, filled: int) -> None:
        """Makes room for `count` positions, and keeps the first `filled`."""
        if count + SPARE <= self.room:
            return
        room = max(count + SPARE, 2 * self.room)
        shapes = [(*old.shape[:2], room, old.shape[3]) for old in self.arrays]
        sizes = (math.prod(x) * old.itemsize for x, old in zip(shapes, self.arrays, strict=True))
        *starts, total = accumulate(sizes)
        try:
            block = allocate(total)  # a single one can have huge pages
        except MemoryError as error:
            tokens = self.batch * count
            message = f"There is no memory for {tokens:,} tokens: {error}.\nAsk for fewer."
            raise InputError(message) from None
        larger = []
        for part, shape, old in zip(np.split(block, starts), shapes, self.arrays, strict=True):
            larger.append(new := part.view(old.dtype).reshape(shape))
            new[:, :, :filled] = old[:, :, :filled]
        self.arrays, self.room = larger, room


def forgotten_at(known: int, windows: Sequence[int]) -> list[int]:
    """How many of the `known` positions have left each sliding window.

    As in transformers, a sliding layer keeps one position less than its window has.
    """
    return [max(known + 1 - window, 0) for window in windows]


def markers_of(known: int, forgotten: Sequence[int]) -> list[np.ndarray]:
    """The step's marker inputs, whose lengths encode `forgotten` and `known`."""
    return [np.zeros(end - start + 1, np.bool_) for start, end in pairwise([0, *forgotten, known])]
