"""What the benchmarks of language models need of a decoder, and how they reach Stepwell's."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

import stepwell

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Decoder(Protocol):
    """One sequence with its key-value cache. Both methods return the logits of the next token."""

    def go_to(self, prompt: Sequence[int]) -> np.ndarray:
        """Takes a prompt, of which a prefix that is in the cache is not computed again."""
        ...

    def append(self, token: int) -> np.ndarray: ...


def decoder_of(model: stepwell.LanguageModel, room: int) -> Any:
    """The decoder that `model.generate` runs, with room for so many tokens."""
    (decoder := model._loaded.decoder()).reserve(room)
    return decoder


def cache_bytes_of_a_token(model: stepwell.LanguageModel) -> float:
    """The bytes of one token's keys and values in all layers."""
    arrays = decoder_of(model, 1024)._buffers.arrays
    return sum(x.nbytes for x in arrays) / 1024
