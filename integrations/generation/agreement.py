"""Checks that decoding with the step gives the logits of transformers, before it is compiled."""

import sys
from collections.abc import Container, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

from ...compiler.frontend.torch_compat import pytree
from ...runtime.call.arrays import to_torch
from ..huggingface.buffers import Buffers
from ..huggingface.pretrained import context_length
from ..huggingface.step import cache_at
from ..huggingface.step_compiler import StepCompiler
from .causal import taking_tokens
from .decoder import CacheRules, Decoder, TakeTokens

_PROMPT, _NEW_TOKENS = 11, 2
# The tolerance, relative to the largest logit.
_ROUNDING = 1e-3


def checked_rules(compiler: StepCompiler) -> CacheRules:
    """The model's `CacheRules`, checked against transformers on a chunked prompt and an answer."""
    switches = _switches(compiler.model.config)
    restarts: Container[int] = [length for length in switches if _drops_cache(compiler, length)]
    if compiler.model.generation_config.use_cache is False:
        restarts = range(sys.maxsize)
    step = taking_tokens(partial(in_pytorch, compiler), compiler.step.input_names)
    windows, context = compiler.step.windows, context_length(compiler.model.config) or sys.maxsize
    sees_past = any(_sees_past_window(compiler, step, n) for n in windows if n < context)
    rules = CacheRules(compiler.layouts, windows, sees_past, switches, restarts)

    decoder, prompt = Decoder(step, rules), compiler.tokens(_PROMPT).tolist()
    theirs = _in_transformers(compiler, prompt)
    decoder.go_to(prompt[: len(prompt) // 2])
    ours = [decoder.go_to(prompt), *(decoder.append(int(x.argmax())) for x in theirs[:-1])]
    largest = np.abs(np.nan_to_num(theirs, posinf=0, neginf=0)).max()
    if np.shape(ours) != np.shape(theirs) or not np.allclose(ours, theirs, 0, _ROUNDING * largest):
        raise compiler.refusal("its results change when it takes its tokens in several steps")
    return rules


def in_pytorch(compiler: StepCompiler, *arrays: Any) -> list[np.ndarray]:
    """Run the step in eager PyTorch, on NumPy arrays as the compiled step does."""
    with compiler.running("with a cache of a fixed size"):
        return [x.numpy() for x in compiler.step(*pytree.tree_map(to_torch, arrays))]


def _in_transformers(compiler: StepCompiler, prompt: Sequence[int]) -> list[np.ndarray]:
    """The logits of the model's own greedy `generate`, without processors or stopping criteria."""
    model, ids = compiler.model, torch.tensor([prompt])
    own, asked = model.generation_config, {"output_logits": True, "return_dict_in_generate": True}
    plain = transformers.GenerationConfig(use_cache=own.use_cache, max_new_tokens=_NEW_TOKENS)
    model.generation_config = plain
    try:
        with compiler.running("in transformers' generate, given only text"):
            result = model.generate(ids, attention_mask=torch.ones_like(ids), **asked)
            return [logits[0].numpy() for logits in result.logits]
    finally:
        model.generation_config = own


def _sees_past_window(compiler: StepCompiler, take: TakeTokens, size: int) -> bool:
    """Whether a position that has just left the windows of this size changes the logits."""
    kept = Buffers(compiler.layouts, compiler.step.windows, 1)
    kept.advance(0, size + 1, none := [0] * len(kept.windows))

    def logits(first: float) -> np.ndarray:
        for array, layout in zip(kept.arrays, kept.layouts, strict=True):
            array.fill(0)
            array[:, :, 0] = first * (layout.window == size) * np.cos(np.arange(array.shape[3]))
        return take(compiler.tokens(1).tolist(), size, none, kept)

    return not np.array_equal(logits(0), logits(1))


def _switches(config: Any) -> list[int]:
    """The sequence lengths past which LongRoPE uses other frequencies for all positions."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    kinds = [rope, *(x for x in rope.values() if isinstance(x, Mapping))]
    long = (x for x in kinds if x.get("rope_type") == "longrope")
    return sorted({x["original_max_position_embeddings"] for x in long})


def _drops_cache(compiler: StepCompiler, known: int) -> bool:
    """Whether `generate` discards the cache for the token that follows `known` tokens."""
    name, tokens = compiler.step.interface.cache, compiler.tokens(known + 1)[None]
    kept = {name: cache_at(known, len(compiler.step.counts)), "next_sequence_length": 1}
    with compiler.running("with a key-value cache"):
        return compiler.model.prepare_inputs_for_generation(tokens, **kept).get(name) is None
