"""The methods of `generate` that an accelerated model has in place of those of its class.

A compiled step can take less time than the Python between two steps. Each method here gives the
results of the one that it replaces.
"""

import math
from typing import Any

import torch
import transformers
from transformers.cache_utils import Cache

from ...compiler.frontend.state.replacements import Replacement
from ..acceleration.forward import checked_only_once
from ..acceleration.openmp import pytorch_on_one_thread
from .caches import Storage, parts_of
from .greedy import greedy_search, is_unobserved, settings_of, takes_over
from .padding import generating_privately

_SHOW_THE_CACHE = "return_dict_in_generate", "past_key_values", "cache", "custom_generate"


def replace_methods(model: Any) -> None:
    kinds = Generate, GetLogitsProcessor, *[ReorderCache] * (not hasattr(model, ReorderCache.NAME))
    for kind in kinds:
        setattr(model, kind.NAME, kind(model))


class Generate(Replacement):
    NAME = "generate"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_private = False
        if self.own is None and len(args) <= 1 and is_unobserved(self.module):
            settings = settings_of(self.module, kwargs)
            is_private = all(vars(settings).get(x) in (None, False) for x in _SHOW_THE_CACHE)
            if takes_over(settings):
                kwargs["custom_generate"] = greedy_search
        privately = generating_privately(self.module if is_private else None)
        with checked_only_once(), pytorch_on_one_thread(), privately:
            return self.__wrapped__(*args, **kwargs)


class ReorderCache(Replacement):
    """Reorders the cache in place after each beam search step. Its own method would copy it all."""

    NAME = "_reorder_cache"

    def __call__(self, cache: Any, rows: torch.Tensor) -> Cache:
        own, _ = parts_of(cache)  # the beams of one sequence have equal keys from the encoder
        if (storage := Storage.behind(own)) is None:
            cache.reorder_cache(rows)
        else:
            storage.reorder(rows.numpy())
        return cache


class GetLogitsProcessor(Replacement):
    NAME = "_get_logits_processor"

    def __call__(self, /, *args: Any, **kwargs: Any) -> transformers.LogitsProcessorList:
        return _Processors(self.__wrapped__(*args, **kwargs))


class _Processors(transformers.LogitsProcessorList):
    """A list of logits processors that bans tokens by indexing.

    To ban a few tokens, transformers would compare the whole vocabulary with each of them.
    """

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        given = scores
        for processor in self:
            if (banned := _banned_by(processor, input_ids.shape[-1])) is None:
                scores = transformers.LogitsProcessorList([processor])(input_ids, scores, **kwargs)
                given = scores
            elif known := [x for x in banned if 0 <= x < scores.shape[-1]]:
                scores = scores.clone() if scores is given else scores
                scores.numpy()[..., known] = -math.inf
        return scores


def _banned_by(processor: Any, length: int) -> list[int] | None:
    """The tokens that `processor` bans at this length, or None if it does more than ban tokens."""
    match type(processor):
        case transformers.MinLengthLogitsProcessor:
            tokens, applies = processor.eos_token_id, length < processor.min_length
        case transformers.MinNewTokensLengthLogitsProcessor:
            new = length - processor.prompt_length_to_skip
            tokens, applies = processor.eos_token_id, new < processor.min_new_tokens
        case transformers.SuppressTokensAtBeginLogitsProcessor:
            tokens, applies = processor.begin_suppress_tokens, length == processor.begin_index
        case transformers.SuppressTokensLogitsProcessor:
            tokens, applies = processor.suppress_tokens, True
        case _:
            return None
    return tokens.flatten().tolist() if applies else []
