"""A model's `generation_config`, as transformers' own logits processors and stopping criteria."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from transformers.modeling_outputs import CausalLMOutput

from ...errors import CompileError
from ..huggingface.pretrained import quiet
from .sampling import Sampling

# These would choose another search than one sequence of greedy or sampled tokens, or another cache.
_OVERRIDDEN = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "early_stopping": None,
    "length_penalty": None,
    "penalty_alpha": None,
    "dola_layers": None,
    "prompt_lookup_num_tokens": None,
    "cache_implementation": None,
    "use_cache": False,
    "max_length": None,
}
# These change the text, but are neither a logits processor nor a stopping criterion.
_UNSUPPORTED = "token_healing", "force_words_ids", "constraints"
# Logits that are divided by a temperature in this range stay within float32.
_COLDEST, _HOTTEST = 1e-30, 1e30

Logits = Callable[[Sequence[int]], np.ndarray]


@dataclass
class Answer:
    """One sequence being generated: its tokens, logits processors and stopping criteria."""

    tokens: torch.Tensor
    processors: Any
    criteria: Any

    def scores(self, logits: np.ndarray) -> np.ndarray:
        """The logits after all processors. The temperature and top-p are computed in NumPy.

        PyTorch would sort the whole vocabulary, and leave its threads spinning beside ours, which
        can take longer than a small model's step.
        """
        for processor in self.processors:
            if type(processor) is transformers.TemperatureLogitsWarper:
                with np.errstate(over="ignore"):  # a model may ban a token with the least float
                    logits = logits / np.float32(processor.temperature)
            elif type(processor) is transformers.TopPLogitsWarper:
                logits = _nucleus(logits, processor.top_p)
            else:
                logits = processor(self.tokens, torch.from_numpy(logits)[None])[0].numpy()
        return logits

    def ends_with(self, token: int) -> bool:
        """Append `token`, and return whether a stopping criterion ends the sequence there."""
        self.tokens = torch.cat([self.tokens, torch.tensor([[token]])], dim=1)
        return bool(self.criteria(self.tokens, None))


def _nucleus(logits: np.ndarray, top_p: float) -> np.ndarray:
    """Bans all but the fewest tokens whose probabilities add up to `top_p`."""
    if not np.isfinite(best := logits.max()):
        return logits
    probabilities = np.exp(logits.astype(np.float64) - best)
    probabilities /= probabilities.sum()
    # The others cannot add up to the rest, and leaving them out spares most of the sort.
    tokens = np.flatnonzero(probabilities >= (1 - top_p) / len(probabilities))
    tokens = tokens[np.argsort(-probabilities[tokens], kind="stable")]
    tokens = tokens[: np.searchsorted(np.cumsum(probabilities[tokens]), top_p) + 1]
    kept = np.full_like(logits, -np.inf)
    kept[tokens] = logits[tokens]
    return kept


class Settings:
    """A model's generation settings. It keeps no reference to the model's weights."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._name, self._vocabulary = model.name_or_path, model.config.get_text_config().vocab_size
        self._config = config = copy.deepcopy(model.generation_config)
        vars(config).update(_OVERRIDDEN)
        config.top_k = config.top_k or 0  # or transformers would take 50, which nobody asked for
        with self._blamed():
            if unsupported := [name for name in _UNSUPPORTED if getattr(config, name, None)]:
                raise ValueError(f"{unsupported[0]} is not supported.")
            strings, config.stop_strings = config.stop_strings, None
            self._stops = [transformers.StopStringCriteria(tokenizer, strings)] if strings else []
        self._rehearse()

    def begin(
        self,
        prompt: Sequence[int],
        count: int,
        sampling: Sampling,
        logits_after: Logits,
    ) -> Answer:
        """Start an answer of at most `count` tokens. `sampling` overrides the model's settings.

        `logits_after` runs the model on other tokens, for classifier-free guidance.
        """
        config = copy.copy(self._config)
        config.max_new_tokens, config.do_sample = count, not sampling.is_greedy
        if sampling.repetition_penalty is not None:
            config.repetition_penalty = float(sampling.repetition_penalty)
        if config.do_sample:
            config.top_k = int(sampling.top_k or config.top_k)
            temperature = sampling.temperature or config.temperature or 1
            config.temperature = float(min(max(temperature, _COLDEST), _HOTTEST))
            config.top_p = float(sampling.top_p or config.top_p or 1)
        model: Any = _StandIn(self._vocabulary, config, logits_after)
        stops = transformers.StoppingCriteriaList(self._stops)
        with self._blamed():
            ids = torch.tensor([prompt])
            return model.generate(ids, stopping_criteria=stops, custom_generate=_unstarted)

    def _rehearse(self) -> None:
        """Dry-run one token, since some processors check their settings only when called."""
        logits = np.zeros(self._vocabulary, np.float32)
        with quiet():
            answer = self.begin([0], 1 << 30, Sampling(1), lambda _: logits)
        with self._blamed():
            answer.ends_with(int(answer.scores(logits).argmax()))

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise CompileError(
                f"Cannot follow the generation settings of {self._name}: {error}\n"
                "Correct or remove that setting in its generation_config.json."
            ) from error


def _unstarted(
    _: Any, input_ids: torch.Tensor, logits_processor: Any, stopping_criteria: Any, **__: Any
) -> Answer:
    """A `custom_generate` that skips the loop, and returns what `generate` has prepared for it."""
    return Answer(input_ids, logits_processor, stopping_criteria)


class _StandIn(transformers.PreTrainedModel, transformers.GenerationMixin):
    """A model without weights, with just enough for `generate` to prepare its loop."""

    def __init__(self, vocabulary: int, settings: Any, logits_after: Logits) -> None:
        config: Any = transformers.PreTrainedConfig()
        config.vocab_size = vocabulary
        super().__init__(config)
        self.generation_config, self.logits_after = settings, logits_after

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def forward(self, input_ids: torch.Tensor, **_: Any) -> CausalLMOutput:
        logits: Any = torch.from_numpy(self.logits_after(input_ids[0].tolist()))[None, None]
        return CausalLMOutput(logits=logits)
