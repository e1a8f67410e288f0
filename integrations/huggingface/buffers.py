"""The memory of a key-value cache, into which the compiled step writes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from ...errors import InputError
from ...runtime.memory import allocate

# A step never fills the cache. That size would need a variant, since a slice is then the whole.
SPARE = 2
# Moving copies all that is kept, so a short answer should not need it.
LEAST_ROOM_AHEAD = 64


class Layout(NamedTuple):
    """The head count, head size, dtype and sliding window of one layer's keys, or of its values."""

    heads: int
    features: int
    dtype: np.dtype
    window: int | None


@dataclass(frozen=True)
class Span:
    """The arrays of the layers that have one window, or none: `room` positions from `first`."""

    arrays: Sequence[np.ndarray]
    first: int = 0
    room: int = 0

    def moved(self, first: int, filled: int, room: int) -> "Span":
        """A span in new memory, with the positions from `first` up to `filled`.

        This one stays as it is, since views of it may have been handed out.
        """
        shapes = [(*old.shape[:2], room, old.shape[3]) for old in self.arrays]
        sizes = (math.prod(x) * old.itemsize for x, old in zip(shapes, self.arrays, strict=True))
        bounds = list(accumulate(sizes, initial=0))
        try:
            block = allocate(bounds[-1])  # a single one can have huge pages
        except MemoryError as error:
            tokens = shapes[0][0] * (room - SPARE)
            message = f"There is no memory for {tokens:,} tokens: {error}.\nAsk for fewer."
            raise InputError(message) from None
        arrays = []
        for (start, end), shape, old in zip(pairwise(bounds), shapes, self.arrays, strict=True):
            arrays.append(new := block[start:end].view(old.dtype).reshape(shape))
            new[:, :, : filled - first] = old[:, :, first - self.first : filled - self.first]
        return Span(arrays, first, room)


class Buffers:
    """The buffers of a key-value cache: a [batch, heads, room, features] array for each layout."""

    def __init__(self, layouts: Sequence[Layout], windows: Sequence[int], batch: int) -> None:
        self.layouts, self.windows, self.batch = layouts, windows, batch
        self.spans: dict[int | None, Span] = {}
        for window in (None, *windows):
            own = (x for x in layouts if x.window == window)
            empty = [np.empty((batch, x.heads, 0, x.features), x.dtype) for x in own]
            self.spans[window] = Span(empty)
        self.arrays = self._in_order(self.spans)

    @property
    def room(self) -> int:
        """The room of the layers without a window, which is the length of the attention mask."""
        return self.spans[None].room

    def reserve(self, count: int, filled: int) -> None:
        """Makes room for `count` positions in the layers without a window, and keeps `filled`."""
        if count + SPARE > self.room:
            self.place(None, self.spans[None].moved(0, filled, max(count + SPARE, 2 * self.room)))

    def advance(self, filled: int, count: int, dropped: Sequence[int]) -> None:
        """Makes room for `count` positions after `filled`. Each window may lose its `dropped`.

        A sliding layer moves when it reaches the end of its room, or has far too much of it, as
        after a long prompt. It gets half as much again as it needs, so a move is rare.
        """
        self.reserve(filled + count, filled)
        for window, first in zip(self.windows, dropped, strict=True):
            span, end = self.spans[window], filled + count + SPARE
            first = max(first, span.first)
            room = end - first + max((filled - first) // 2, LEAST_ROOM_AHEAD)
            if end > span.first + span.room or span.room > 2 * room:
                self.place(window, span.moved(first, filled, room))

    def place(self, window: int | None, span: Span) -> None:
        spans = self.spans | {window: span}
        self.spans, self.arrays = spans, self._in_order(spans)  # an interrupt cannot part them

    def markers(self, known: int, forgotten: Sequence[int]) -> list[np.ndarray]:
        """The step's marker inputs, when each window has `forgotten` some of the `known`."""
        firsts = (self.spans[window].first for window in self.windows)
        return markers_of(known, forgotten, [x - y for x, y in zip(forgotten, firsts, strict=True)])

    def _in_order(self, spans: Mapping[int | None, Span]) -> list[np.ndarray]:
        arrays = {window: iter(span.arrays) for window, span in spans.items()}
        return [next(arrays[layout.window]) for layout in self.layouts]


def forgotten_at(known: int, windows: Sequence[int]) -> list[int]:
    """How many of the `known` positions have left each sliding window.

    As in transformers, a sliding layer keeps one position less than its window has.
    """
    return [max(known + 1 - window, 0) for window in windows]


def markers_of(known: int, forgotten: Sequence[int], stale: Sequence[int]) -> list[np.ndarray]:
    """The step's marker inputs, whose lengths encode `stale`, `forgotten` and `known`."""
    counts = *stale, *(end - start for start, end in pairwise([0, *forgotten, known]))
    return [np.zeros(count + 1, np.bool_) for count in counts]
