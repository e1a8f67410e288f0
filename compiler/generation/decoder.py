"""One sequence of tokens, with its keys and values."""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile
from operator import eq

import numpy as np

from ...errors import InputError
from ...runtime.memory import allocate

# A longer prompt is taken in pieces, which bounds the arena.
MOST_TOKENS_AT_ONCE = 512


@dataclass(frozen=True)
class CacheRules:
    """What transformers' `generate` keeps of a sequence.

    It takes a prompt in one call, and then one token in each. Where that shows in the logits, the
    decoder has to do as it does.
    """

    shapes: Sequence[tuple[int, int]]
    """The heads and the features of each cache."""
    window: int | None
    """A token after the prompt sees only so many positions, but one in the prompt sees all."""
    switches: Sequence[int]
    """A call that goes past one of these lengths computes all its positions in another way."""
    restarts: Container[int]
    """The lengths at which the cache is dropped, and all tokens are taken as a new prompt."""


class Decoder:
    def __init__(self, step: Callable[..., np.ndarray], rules: CacheRules) -> None:
        """`step` is as frontend/huggingface/causal.py describes it."""
        self.tokens: list[int] = []
        self._step, self._rules, self._room = step, rules, 0
        self._caches = [np.empty((1, heads, 0, n), np.float32) for heads, n in rules.shapes]
        # So many entries are what any prompt would give whose last switch is this one.
        self._reusable, self._switch = 0, 0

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

    def go_to(self, prompt: Sequence[int]) -> np.ndarray:
        """The logits after `prompt`. What it has in common with the present tokens is kept."""
        self.reserve(len(prompt))
        switch = max((n for n in self._rules.switches if n < len(prompt)), default=0)
        reusable = self.tokens[: self._reusable if switch == self._switch else 0]
        del self.tokens[shared_length(reusable, prompt[:-1]) :]
        self._reusable, self._switch = len(prompt), switch
        first_end = max(len(self.tokens) + MOST_TOKENS_AT_ONCE, switch + 1)
        for end in range(first_end, len(prompt), MOST_TOKENS_AT_ONCE):
            self._take(prompt[len(self.tokens) : end])
        return self._take(prompt[len(self.tokens) :])

    def append(self, token: int) -> np.ndarray:
        """The logits after one further token."""
        known, rules = len(self.tokens), self._rules
        if known in rules.restarts:
            return self.go_to([*self.tokens, token])
        self.reserve(known + 1)
        forgotten = 0 if rules.window is None else max(known + 1 - rules.window, 0)
        if self._reusable == known and not forgotten and known not in rules.switches:
            self._reusable += 1
        return self._take([token], forgotten)

    def _take(self, tokens: Sequence[int], forgotten: int = 0) -> np.ndarray:
        marker = np.zeros(len(self.tokens) - forgotten + 1, np.bool_)
        before = [] if self._rules.window is None else [np.zeros(forgotten + 1, np.bool_)]
        logits = self._step(np.array([tokens], np.int64), marker, self._caches, *before)
        self.tokens += tokens
        return logits


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the longest prefix that the two have in common."""
    return sum(takewhile(bool, map(eq, first, second)))
