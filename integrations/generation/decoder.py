"""Decodes one sequence of tokens, and keeps its key-value cache."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from operator import eq
from typing import TypeAlias

import numpy as np

from ..huggingface.buffers import Buffers, Layout, Span, forgotten_at

# A longer prompt is prefilled in chunks, which bounds the arena.
MOST_TOKENS_AT_ONCE = 512
# A sliding layer keeps so many positions before its window. A chat template may spell the end of a
# turn otherwise once another follows.
REWIND = 32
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


@dataclass(frozen=True)
class _Checkpoint:
    """The memory of each sliding window after `length` tokens. No later one overwrites it."""

    length: int
    spans: Mapping[int, Span]

    def serves(self, length: int) -> bool:
        """Whether it holds all that is seen after `length` tokens, or after its own if fewer."""
        seen = forgotten_at(min(length, self.length), list(self.spans))
        return all(span.first <= x for span, x in zip(self.spans.values(), seen, strict=True))


class Decoder:
    def __init__(self, step: TakeTokens, rules: CacheRules) -> None:
        self.tokens: list[int] = []
        self._step, self._rules = step, rules
        self._buffers = Buffers(rules.layouts, rules.windows, 1)
        self._after_prompt = self._checkpoint()
        # So many entries are what any prompt would give whose last switch is this one.
        self._reusable, self._switch = 0, 0

    def reserve(self, count: int) -> None:
        """Grow the layers without a sliding window to hold `count` tokens in total."""
        self._buffers.reserve(count, len(self.tokens))

    def go_to(self, prompt: Sequence[int]) -> np.ndarray:
        """Prefill `prompt` and return the next logits. An already cached prefix is reused."""
        self.reserve(len(prompt))
        switch = max((n for n in self._rules.switches if n < len(prompt)), default=0)
        reusable = self.tokens[: self._reusable if switch == self._switch else 0]
        self._go_back(shared_length(reusable, prompt[:-1]))
        self._reusable, self._switch = len(prompt), switch
        first_end = max(len(self.tokens) + MOST_TOKENS_AT_ONCE, switch + 1)
        for end in range(first_end, len(prompt), MOST_TOKENS_AT_ONCE):
            self._take(prompt[len(self.tokens) : end], is_prompt=True)
        logits = self._take(prompt[len(self.tokens) :], is_prompt=True)
        self._after_prompt = self._checkpoint()
        return logits

    def append(self, token: int) -> np.ndarray:
        """Decode one more token, and return the logits after it."""
        known, rules = len(self.tokens), self._rules
        if known in rules.restarts:
            return self.go_to([*self.tokens, token])
        has_slid = any(forgotten_at(known, rules.windows))
        is_unlike_a_prompt = known in rules.switches or (rules.sees_past_windows and has_slid)
        if self._reusable == known and not is_unlike_a_prompt:
            self._reusable += 1
        return self._take([token], is_prompt=False)

    def _checkpoint(self) -> _Checkpoint:
        spans = {window: self._buffers.spans[window] for window in self._rules.windows}
        return _Checkpoint(len(self.tokens), spans)

    def _go_back(self, length: int) -> None:
        """Keep the first `length` tokens, or fewer if the sliding windows have moved on too far.

        They then go back to the end of the last prompt, or else to the start.
        """
        now = self._checkpoint()
        start = _Checkpoint(0, {window: replace(x, first=0) for window, x in now.spans.items()})
        chosen = next(x for x in (now, self._after_prompt, start) if x.serves(length))
        del self.tokens[min(length, chosen.length) :]
        for window, span in chosen.spans.items():
            self._buffers.place(window, span)
        self._after_prompt = self._checkpoint()

    def _take(self, tokens: Sequence[int], is_prompt: bool) -> np.ndarray:
        known, windows = len(self.tokens), self._rules.windows
        forgotten, dropped = forgotten_at(known, windows), forgotten_at(known - REWIND, windows)
        if self._rules.sees_past_windows:  # so each later prompt needs all positions
            dropped = [0] * len(windows)
            forgotten = dropped if is_prompt else forgotten
        self._buffers.advance(known, len(tokens), dropped)
        logits = self._step(tokens, known, forgotten, self._buffers)
        self.tokens += tokens
        return logits


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the longest prefix that the two have in common."""
    return sum(takewhile(bool, map(eq, first, second)))
