"""The key from which one call computes all of its random numbers."""

import os
import sys
from dataclasses import dataclass
from itertools import count

from ...errors import InputError

# The name of the state that holds it.
KEY = "stepwell.random_key"
_WORD = (1 << 64) - 1


@dataclass(frozen=True)
class _Fork:
    """A forked child's salt, without which it would repeat its parent's random numbers."""

    salt: int
    torch_seed: int | None


_fork = _Fork(0, None)


def _note_fork() -> None:
    global _fork
    torch = sys.modules.get("torch")
    _fork = _Fork(_entropy(), torch and torch.initial_seed())


os.register_at_fork(after_in_child=_note_fork)


class Seeds:
    """The source of random keys: PyTorch's generator if it is imported, until `seed` is called."""

    def __init__(self) -> None:
        self._own: tuple[int, count[int], _Fork] | None = None

    def seed(self, number: object) -> None:
        if not hasattr(number, "__index__"):
            raise InputError(f"A seed must be a whole number, but got {number!r}.")
        self._own = number.__index__(), count(1), _fork  # pyright: ignore[reportAttributeAccessIssue]

    def draw(self) -> int:
        """The next key. Never 0, with which all operators of a graph draw the same numbers."""
        if self._own is not None:
            seed, calls, fork = self._own
            return _split_mix(seed ^ _fork.salt * (fork is not _fork), next(calls)) | 1
        if (torch := sys.modules.get("torch")) is None:
            return _entropy() | 1
        drawn = int(torch.empty((), dtype=torch.int64, device="cpu").random_())
        return _split_mix(drawn ^ _fork.salt * (torch.initial_seed() == _fork.torch_seed), 1) | 1


def _entropy() -> int:
    return int.from_bytes(os.urandom(8))


def _split_mix(seed: int, n: int) -> int:
    """The n-th number of SplitMix64 (Steele, Lea and Flood, 2014). The C header has the same."""
    x = (seed + n * 0x9E3779B97F4A7C15) & _WORD
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _WORD
    return x ^ x >> 31
