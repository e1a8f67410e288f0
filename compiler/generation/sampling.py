"""How many tokens are generated, and how each is chosen."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from ...errors import Error, InputError


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float | None
    top_p: float | None
    seed: int | None

    def __post_init__(self) -> None:
        count, temperature, top_p, seed = vars(self).values()
        if not _is_whole(count):
            raise InputError(f"max_new_tokens must be a whole number from 0, but is {count!r}.")
        if temperature is not None and not (_is_real(temperature) and 0 <= temperature < math.inf):
            raise InputError(f"temperature must be 0, for greedy, or more, but is {temperature!r}.")
        if top_p is not None and not (_is_real(top_p) and 0 < top_p <= 1):
            raise InputError(f"top_p must be above 0 and at most 1, but is {top_p!r}.")
        if seed is not None and not _is_whole(seed):
            raise InputError(f"seed must be a whole number from 0, but is {seed!r}.")

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or (self.temperature is None and self.top_p is None)

    def choose(self, scores: np.ndarray, random: np.random.Generator) -> int:
        """`scores` are logits that the temperature and all other settings have been applied to."""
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
