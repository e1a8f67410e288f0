"""How many tokens are generated, and how each is chosen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from ...errors import Error, InputError


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    stop: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        count, temperature, top_p, seed, top_k, penalty, stop = vars(self).values()
        if not _is_whole(count):
            raise InputError(f"max_new_tokens must be a whole number from 0, but is {count!r}.")
        if temperature is not None and not (_is_real(temperature) and 0 <= temperature < math.inf):
            raise InputError(f"temperature must be 0, for greedy, or more, but is {temperature!r}.")
        if top_p is not None and not (_is_real(top_p) and 0 < top_p <= 1):
            raise InputError(f"top_p must be above 0 and at most 1, but is {top_p!r}.")
        if seed is not None and not _is_whole(seed):
            raise InputError(f"seed must be a whole number from 0, but is {seed!r}.")
        if top_k is not None and not (_is_whole(top_k) and top_k > 0):
            raise InputError(f"top_k must be a whole number from 1, but is {top_k!r}.")
        if penalty is not None and not (_is_real(penalty) and 0 < penalty < math.inf):
            raise InputError(f"repetition_penalty must be above 0, but is {penalty!r}.")
        is_listed = isinstance(stop, str | list | tuple | None)
        if not is_listed or not all(isinstance(x, str) and x for x in self.stops):
            raise InputError(
                f"stop must be a string or a list of them, none empty, but is {stop!r}."
            )

    @property
    def stops(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or {self.temperature, self.top_p, self.top_k} == {None}

    def choose(self, scores: np.ndarray, random: np.random.Generator) -> int:
        """Pick the next token from `scores`: the logits after temperature and other settings."""
        best = int(scores.argmax())
        if not math.isfinite(scores[best]):
            raise Error(
                f"The model's best logit is {scores[best]}. "
                "Check its weights, and that its generation settings leave a token to choose."
            )
        if self.is_greedy:
            return best
        tokens = np.flatnonzero(scores > -math.inf)
        weights = np.exp(scores[tokens].astype(np.float64) - scores[best])
        return int(random.choice(tokens, p=weights / weights.sum()))


def _is_real(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0
