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

    def choose(self, logits: np.ndarray, random: np.random.Generator) -> int:
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise Error(f"The model's best logit is {logits[best]}. Check its weights.")
        if self.temperature == 0 or (self.temperature is None and self.top_p is None):
            return best
        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits[best]) / (self.temperature or 1))
        tokens = _nucleus(weights / weights.sum(), self.top_p or 1)
        return int(random.choice(tokens, p=weights[tokens] / weights[tokens].sum()))


def _nucleus(probabilities: np.ndarray, top_p: float) -> np.ndarray:
    """The fewest tokens that have `top_p` together."""
    # The others cannot add up to the rest, and leaving them out spares most of the sort.
    tokens = np.flatnonzero(probabilities >= (1 - top_p) / len(probabilities))
    if top_p == 1:
        return tokens
    tokens = tokens[np.argsort(-probabilities[tokens], kind="stable")]
    return tokens[: np.searchsorted(np.cumsum(probabilities[tokens]), top_p) + 1]


def _is_real(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0
