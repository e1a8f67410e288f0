"""Why compiled code stopped early, and the error that says so."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...errors import InputError


@dataclass(frozen=True)
class Fault:
    cause: str
    """The kind of fault: `index`, `condition` or `arena`."""
    message: str

    def error(self, words: Sequence[int], sizes: Mapping[str, int]) -> InputError:
        if self.cause == "index":
            index, lowest, limit = words
            return InputError(
                f"{self.message} that is out of range: "
                f"{index}, where {lowest} to {limit - 1} is expected."
            )
        named = dict.fromkeys(re.findall(r"\??\w+", self.message.partition(" needs ")[2]))
        came = ", ".join(f"{name} = {sizes[name]}" for name in named if name in sizes)
        return InputError(f"{self.message}, but got {came}." if came else f"{self.message}.")
