"""Checks that decoding with the step gives the logits of transformers, before it is compiled."""

import sys
from collections.abc import Container
from typing import TYPE_CHECKING

import numpy as np

from .decoder import CacheRules, Decoder

if TYPE_CHECKING:
    from ..frontend.huggingface.causal import Step

_NEW_TOKENS = 2
# Of the largest logit.
_ROUNDING = 1e-3


def checked_rules(step: "Step") -> CacheRules:
    """The rules of the model's cache, once a prompt in two pieces and an answer bear them out."""
    switches = step.switches()
    restarts: Container[int] = [length for length in switches if step.drops_cache_at(length)]
    if step.model.generation_config.use_cache is False:
        restarts = range(sys.maxsize)
    rules = CacheRules(step.caches, step.window, switches, restarts)

    decoder, prompt = Decoder(step.in_pytorch, rules), step.example_prompt()
    theirs = step.in_transformers(prompt, _NEW_TOKENS)
    decoder.go_to(prompt[: len(prompt) // 2])
    ours = [decoder.go_to(prompt), *(decoder.append(int(x.argmax())) for x in theirs[:-1])]
    largest = np.abs(np.nan_to_num(theirs, posinf=0, neginf=0)).max()
    if np.shape(ours) != np.shape(theirs) or not np.allclose(ours, theirs, 0, _ROUNDING * largest):
        raise step.refusal("its results change when it takes its tokens in several steps")
    return rules
