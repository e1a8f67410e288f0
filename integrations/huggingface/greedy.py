"""Greedy search in a tight loop, for the common call in which only the tokens are asked for.

transformers prepares the arguments of the first two steps. All later ones follow from the second's.
"""

import copy
from collections.abc import Generator, Mapping
from contextlib import closing
from typing import Any

import numpy as np
import torch
import transformers
from transformers.generation.configuration_utils import GenerationMode
from transformers.generation.utils import GENERATION_MODES_MAPPING, GenerationMixin

from ...compiler.frontend.torch_compat import forward_hooks, global_forward_hooks

_MIRRORED = (
    *("generate", "_sample", "prepare_inputs_for_generation"),
    "_update_model_kwargs_for_generation",
)
# `generate` hands none of these to a search that it is given.
_LOST = (
    *("streamer", "tokenizer", "assistant_model", "assistant_tokenizer", "synced_gpus"),
    "custom_generate",
)


def is_unobserved(model: Any) -> bool:
    """Whether no hook or override sees the steps of `generate`."""
    kind = type(model)
    return (
        all(getattr(kind, x) is getattr(GenerationMixin, x) for x in _MIRRORED)
        and not (forward_hooks(model) or global_forward_hooks())
        and kind.__call__ is torch.nn.Module.__call__
        and not vars(model).keys() & _MIRRORED[1:]
        and hasattr(model.forward, "decoding")
    )


def settings_of(model: Any, kwargs: Mapping[str, Any]) -> Any:
    """The model's generation config, with all that a call of `generate` gives."""
    settings = copy.copy(model.generation_config)
    given = {**getattr(kwargs.get("generation_config"), "__dict__", {}), **kwargs}
    vars(settings).update({name: x for name, x in given.items() if x is not None})
    return settings


def takes_over(settings: Any) -> bool:
    """Whether `greedy_search` can serve an unobserved call with these settings."""
    is_greedy = settings.get_generation_mode() is GenerationMode.GREEDY_SEARCH
    return is_greedy and not any(map(vars(settings).get, _LOST))


def greedy_search(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> Any:
    """Greedy search, with the arguments and the results of `GenerationMixin._sample`."""
    has_cache = any(isinstance(x, transformers.Cache) for x in model_kwargs.values())
    mode = generation_config.get_generation_mode()
    is_usual = mode is GenerationMode.GREEDY_SEARCH and has_cache and model_kwargs["use_cache"]
    if generation_config.return_dict_in_generate or not is_usual:
        given = input_ids, logits_processor, stopping_criteria, generation_config
        return getattr(model, GENERATION_MODES_MAPPING[mode])(*given, **model_kwargs)

    sequences, is_open = [input_ids], np.ones(len(input_ids), np.bool_)
    pads = any(hasattr(x, "eos_token_id") for x in stopping_criteria)
    with closing(_logits(model, sequences, generation_config, model_kwargs)) as steps:
        for logits in steps:
            tokens = logits_processor(sequences[0], logits[:, -1].float()).numpy().argmax(-1)
            if pads and not is_open.all():
                tokens[~is_open] = int(generation_config._pad_token_tensor)
            sequences[0] = torch.from_numpy(np.column_stack([sequences[0].numpy(), tokens]))
            for criterion in stopping_criteria:
                is_open &= ~_is_done(criterion, sequences[0], tokens)
            if not is_open.any():
                break
    return sequences[0]


def _logits(
    model: Any, sequences: list[torch.Tensor], settings: Any, arguments: dict[str, Any]
) -> Generator[torch.Tensor]:
    """Yield the logits after `sequences[0]`, which the caller lengthens by a token each time."""
    output = model._prefill(sequences[0], settings, arguments, not settings.is_assistant)
    yield output.logits
    has_encoder = model.config.is_encoder_decoder
    arguments = model._update_model_kwargs_for_generation(output, arguments, has_encoder)
    second = model.prepare_inputs_for_generation(sequences[0], next_sequence_length=1, **arguments)
    decoding = model.forward.decoding((), second | {"return_dict": True})
    try:
        results = decoding.take()
        logits = decoding.output_of(results).logits
        place = next(n for n, result in enumerate(results) if result is logits)
        while True:
            yield results[place]
            decoding.go_on(sequences[0].numpy()[:, -1])
            results = decoding.take()
    finally:
        decoding.finish()


def _is_done(criterion: Any, sequences: torch.Tensor, last: np.ndarray) -> Any:
    if type(criterion) is transformers.MaxLengthCriteria:
        return np.bool_(sequences.shape[1] >= criterion.max_length)
    if type(criterion) is transformers.EosTokenCriteria:
        return (last[:, None] == criterion.eos_token_id.numpy()).any(1)
    return np.asarray(criterion(sequences, None), np.bool_)
