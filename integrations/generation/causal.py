"""The step of a causal model, for one sequence and with the arguments of `generate`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicCache

from ..huggingface.buffers import Buffers
from ..huggingface.caches import windows_of
from ..huggingface.interface import Interface
from ..huggingface.rotary import make_scaling_traceable
from ..huggingface.step_compiler import StepCompiler
from .decoder import TakeTokens


def step_compiler_for(model: Any) -> StepCompiler:
    """The `StepCompiler` for `model`, as an accelerated `generate` has it, without padding."""
    make_scaling_traceable(model.modules())
    tokens, taken = torch.zeros(1, 1, dtype=torch.int64), Interface.of(model).parameters
    optional = {"attention_mask": tokens, "position_ids": tokens, "logits_to_keep": 1}
    arguments = {"input_ids": tokens, "return_dict": True, "use_cache": True}
    arguments |= {name: value for name, value in optional.items() if name in taken}
    windows = windows_of(DynamicCache(config=model.config))
    return StepCompiler(model, dict(sorted(arguments.items())), windows)


def taking_tokens(step: Callable[..., Sequence[np.ndarray]], names: Sequence[str]) -> TakeTokens:
    """Wrap `step` as a `TakeTokens`, which returns the logits after the last token.

    `names` are the names of the step's inputs.
    """

    def take(tokens: Sequence[int], known: int, forgotten: Sequence[int], kept: Buffers) -> Any:
        inputs = {
            "input_ids": np.array([tokens], np.int64),
            "attention_mask": np.ones((1, kept.room), np.int64),
            "position_ids": np.arange(known, known + len(tokens))[None],
        }
        given = {name: inputs[name] for name in names}
        return step(given, kept.markers(known, forgotten), kept.arrays, [])[0][0, -1]

    return take
