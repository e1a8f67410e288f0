"""Decodes one sequence of tokens, and keeps its key-value cache."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from typing import TypeAlias

import numpy as np

from ..huggingface.buffers import Buffers, Layout, forgotten_at

# A longer prompt is prefilled in chunks, which bounds the arena.
MOST_TOKENS_AT_ONCE = 512
# Takes the new tokens, the number before them, and how many of those each window has forgotten.
TakeTokens: TypeAlias = Callable[[Sequence[int], int, Sequence[int], Buffers], np.ndarray]


@dataclass(frozen=True)
class CacheRules:
    """How transformers' `generate` uses the key-value cache of a sequence.

    It takes a prompt in one call, and then one token in each. Where that shows in the logits, the
    decoder has to do as it does.
    """

    layouts: Sequence[Layout]
    windows: Sequence[int]
    """The sliding window sizes. A token after the prompt sees only that many positions."""
    sees_past_windows: bool
    """Whether a prompt token sees all positions, because no mask applies the sliding windows."""
    switches: Sequence[int]
    """The lengths past which a call computes all its positions with other rotary frequencies."""
    restarts: Container[int]
    """The lengths at which the cache is dropped, and all tokens are taken as a new prompt."""


class Decoder:
    def __init__(self, step: TakeTokens, rules: CacheRules) -> None:
        self.tokens: list[int] = []
        self._step, self._rules, self._buffers = step, rules, Buffers(rules.layouts, 1)
        # So many entries are what any prompt would give whose last switch is this one.
        self._reusable, self._switch = 0, 0

    def reserve(self, count: int) -> None:
        """Grow the cache to hold `count` tokens in total."""
        self._buffers.reserve(count, len(self.tokens))

    def go_to(self, prompt: Sequence[int]) -> np.ndarray:
        """Prefill `prompt` and return the next logits. An already cached prefix is reused."""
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
        """Decode one more token, and return the logits after it."""
        known, rules = len(self.tokens), self._rules
        if known in rules.restarts:
            return self.go_to([*self.tokens, token])
        self.reserve(known + 1)
        forgotten = forgotten_at(known, rules.windows)
        is_unlike_a_prompt = known in rules.switches or (rules.sees_past_windows and any(forgotten))
        if self._reusable == known and not is_unlike_a_prompt:
            self._reusable += 1
        return self._take([token], forgotten)

    def _take(self, tokens: Sequence[int], forgotten: Sequence[int] | None = None) -> np.ndarray:
        forgotten = forgotten or [0] * len(self._rules.windows)
        logits = self._step(tokens, len(self.tokens), forgotten, self._buffers)
        self.tokens += tokens
        return logits


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the longest prefix that the two have in common."""
    return sum(takewhile(bool, map(eq, first, second)))
