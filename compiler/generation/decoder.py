"""One sequence of tokens, with its keys and values."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np

from ...errors import InputError
from ...runtime.memory import allocate

# A longer prompt is taken in pieces, which bounds the arena.
MOST_TOKENS_AT_ONCE = 512


class Decoder:
    def __init__(self, step: Callable[..., np.ndarray], caches: Sequence[tuple[int, int]]) -> None:
        """`step` and `caches` are as frontend/causal.py describes them."""
        self.tokens: list[int] = []
        self._step, self._room = step, 0
        self._caches = [np.empty((1, heads, 0, n), np.float32) for heads, n in caches]

    def reserve(self, count: int) -> None:
        """Room for so many tokens in all."""
        if count + 2 <= self._room:  # export assumes that no step fills the whole cache
            return
        room, filled = max(count + 2, 2 * self._room), len(self.tokens)
        shapes = [(*old.shape[:2], room, old.shape[3]) for old in self._caches]
        *starts, total = accumulate(map(math.prod, shapes))
        try:
            block = allocate(4 * total).view(np.float32)  # a single one can have huge pages
        except MemoryError as error:
            message = f"There is no memory for {count:,} tokens: {error}.\nAsk for fewer."
            raise InputError(message) from None
        larger = list(map(np.reshape, np.split(block, starts), shapes))
        for new, old in zip(larger, self._caches, strict=True):
            new[:, :, :filled] = old[:, :, :filled]
        self._caches, self._room = larger, room

    def go_to(self, tokens: Sequence[int]) -> np.ndarray:
        """The logits after `tokens`. What they have in common with the present ones is kept."""
        pairs = enumerate(zip(self.tokens, tokens[:-1], strict=False))
        shared = min(len(self.tokens), len(tokens) - 1)
        del self.tokens[next((n for n, (old, new) in pairs if old != new), shared) :]
        return self.append(tokens[len(self.tokens) :])

    def append(self, tokens: Sequence[int]) -> np.ndarray:
        """The logits after one or more further tokens."""
        self.reserve(len(self.tokens) + len(tokens))
        *earlier, last = range(0, len(tokens), MOST_TOKENS_AT_ONCE)
        for first in earlier:
            self._take(tokens[first : first + MOST_TOKENS_AT_ONCE])
        return self._take(tokens[last:])

    def _take(self, tokens: Sequence[int]) -> np.ndarray:
        marker = np.empty(len(self.tokens) + 1, np.bool_)
        logits = self._step(np.array([tokens], np.int64), marker, self._caches)
        self.tokens += tokens
        return logits
