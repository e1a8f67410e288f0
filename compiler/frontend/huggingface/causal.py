"""A Hugging Face causal model as one step of generation, whatever its architecture.

    step(tokens[1, seq], marker[known + 1], caches) -> the logits after the last token

Each cache is an input of the shape [1, head, room, feature], for the keys or the values of one
layer. Only the marker's length counts: it says how many positions are filled. So the model slices
the cache by sizes, and builds its own masks and positions as it does in transformers.

A model with a `window` takes a last input, `forgotten[n + 1]`. Its n positions come before those
of the marker, and the sliding layers do not see them.
"""

import hashlib
import inspect
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ....errors import CompileError
from ..capture.fingerprint import digests_of
from ..torch_compat import pytree
from .executed_code import digest_of_code, plain_values
from .pretrained import context_length, quiet
from .recipes import Recipe

# No two are equal, or export could take them for one size.
_SEQ, _KNOWN, _FORGOTTEN, _ROOM = 5, 6, 2, 19
_WHEREVER_IT_LIES = {"name_or_path": None, "_name_or_path": None}


class _Layer(DynamicLayer):
    def __init__(self, caches: Sequence[Tensor], known: int, first_seen: int | None = None) -> None:
        super().__init__()
        self.caches, self.filled, self.is_initialized = caches, known, True
        self.is_sliding = first_seen is not None
        self.first_seen = 0 if first_seen is None else first_seen

    def get_seq_length(self) -> int:
        return self.filled

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.filled - self.first_seen + query_length, self.first_seen

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        start, count = self.filled, key_states.shape[2]
        self.filled = start + count
        for kept, new in zip(self.caches, (key_states, value_states), strict=True):
            kept.narrow(2, start, count).copy_(new)
        seen = self.filled - self.first_seen
        return tuple(kept.narrow(2, self.first_seen, seen) for kept in self.caches)


class Step(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, taken = model, inspect.signature(model.forward).parameters
        self.cache_parameter = "cache" if "cache" in taken else "past_key_values"
        self.options = {"use_cache": True} | {x: 1 for x in ["logits_to_keep"] if x in taken}
        self.takes_positions = "position_ids" in taken
        self.eval()
        self.layers, self.windows = self._observed_layers()
        self.caches = [shape for layer in self.layers for shape in layer]
        """The heads and the features of each."""
        self.window = self._unmasked_window()
        """The size of a sliding window that only transformers' cache keeps to, and no mask."""

    def forward(
        self,
        tokens: Tensor,
        marker: Tensor,
        caches: Sequence[Tensor],
        forgotten: Tensor | None = None,
    ) -> Tensor:
        known, first_seen, given = marker.shape[0] - 1, None, iter(caches)
        if forgotten is not None:
            first_seen = forgotten.shape[0] - 1
            known += first_seen
        layers: Any = [
            _Layer([*islice(given, len(layer))], known, first_seen if window else None)
            for layer, window in zip(self.layers, self.windows, strict=True)
        ]
        return self._logits(tokens, known, Cache(layers=layers))

    def _logits(self, tokens: Tensor, known: int, kept: Cache) -> Tensor:
        given: dict[str, Any] = {"input_ids": tokens, self.cache_parameter: kept, **self.options}
        if self.takes_positions:  # `generate` counts from 0, even where the model alone would not
            given["position_ids"] = torch.arange(tokens.shape[1])[None] + known
        return self.model(**given).logits[0, -1]

    def in_pytorch(self, *arrays: Any) -> np.ndarray:
        """Takes and gives arrays, as the compiled step does."""
        with self._running("with a cache of a fixed size"):
            return self(*pytree.tree_map(torch.from_numpy, arrays)).numpy()

    def in_transformers(self, prompt: Sequence[int], count: int) -> list[np.ndarray]:
        """The logits of the model's own greedy `generate`, with nothing to alter or to end it."""
        use_cache = self.model.generation_config.use_cache
        plain = transformers.GenerationConfig(use_cache=use_cache, max_new_tokens=count)
        ids, asked = (
            torch.tensor([prompt]),
            {"output_logits": True, "return_dict_in_generate": True},
        )
        own, self.model.generation_config = self.model.generation_config, plain
        try:
            with self._running("in transformers' generate, given only text"):
                result = self.model.generate(ids, attention_mask=torch.ones_like(ids), **asked)
                return [logits[0].numpy() for logits in result.logits]
        finally:
            self.model.generation_config = own

    def switches(self) -> list[int]:
        """The lengths past which a call rotates all of its positions by other frequencies."""
        rope = getattr(self.model.config.get_text_config(), "rope_parameters", None) or {}
        kinds = [rope, *(x for x in rope.values() if isinstance(x, Mapping))]
        long = (x for x in kinds if x.get("rope_type") == "longrope")
        return sorted({x["original_max_position_embeddings"] for x in long})

    def drops_cache_at(self, known: int) -> bool:
        """Whether `generate` starts again for the token that follows so many."""
        layers: Any = [_Layer([], known) for _ in self.layers]
        kept = {self.cache_parameter: Cache(layers=layers), "next_sequence_length": 1}
        with self._running("with a key-value cache"):
            inputs = self.model.prepare_inputs_for_generation(self._tokens(known + 1), **kept)
        return inputs.get(self.cache_parameter) is None

    def _observed_layers(self) -> tuple[list[list[tuple[int, int]]], list[int | None]]:
        """The heads and the features of what each layer keeps, and each one's sliding window."""
        with self._running("with a key-value cache"):
            self._logits(self._tokens(_SEQ), 0, filled := DynamicCache(config=self.model.config))
        layers: Any = filled.layers
        if any(type(x) not in (DynamicLayer, DynamicSlidingWindowLayer) for x in layers):
            raise self.refusal("some of its layers keep more than keys and values")
        kept = [[] if x.keys is None else [x.keys, x.values] for x in layers]
        if not any(kept) or any(x.ndim != 4 for pair in kept for x in pair):
            raise self.refusal("it keeps no keys and values by head and position")
        shapes = [[(x.shape[1], x.shape[3]) for x in pair] for pair in kept]
        return shapes, [x.sliding_window if x.is_sliding else None for x in layers]

    def _unmasked_window(self) -> int | None:
        context = context_length(self.model.config)
        sizes = {n for n in self.windows if n and (context is None or n < context)}
        if not any(map(self._sees_past_window, sizes)):
            return None
        if len(set(self.windows) - {None}) > 1:
            raise self.refusal("its sliding windows differ in size, and its masks ignore them")
        return sizes.pop()

    def _sees_past_window(self, size: int) -> bool:
        """Whether a position that has just left the windows of this size changes the logits."""

        @cache  # layers of one shape share their memory, since a window may be large
        def tensor(shape: tuple[int, int], first: float) -> Tensor:
            kept = torch.zeros(1, shape[0], size + 1, shape[1])
            kept[:, :, 0] = first * torch.arange(shape[1]).cos()
            return kept

        def logits(first: float) -> Tensor:
            caches = [
                tensor(shape, first * (window == size))
                for layer, window in zip(self.layers, self.windows, strict=True)
                for shape in layer
            ]
            with self._running("with a cache of a fixed size"):
                return self(self._tokens(1), _marker(size), caches)

        return not torch.equal(logits(0), logits(1))

    def recipe(self) -> Recipe:
        """A lower precision is measured on these examples, so the known keys and values are real.

        After keys of zeros, a trained model magnifies any rounding many times.
        """
        caches = [torch.zeros(1, heads, _ROOM, n) for heads, n in self.caches]
        with self._running("with a cache of a fixed size"):
            self(self._tokens(_KNOWN + _FORGOTTEN * (self.window is not None)), _marker(0), caches)
        args = [self._tokens(_SEQ), _marker(_KNOWN), caches]
        shapes = [{1: "seq"}, {0: "marker"}, [{2: "room"}] * len(caches)]
        if self.window is not None:
            args.append(_marker(_FORGOTTEN))
            shapes.append({0: "forgotten"})
        return Recipe(self, tuple(args), None, shapes)

    @torch.no_grad()
    def identity(self) -> str:
        """What the exported graph follows from. Export would take most of a warm start."""
        (tokens, *others), modules = self.recipe().args, list(self.modules())

        def run() -> list[Tensor]:
            return [self(tokens, *others), self(tokens[:, :1], *others)]

        logits = run()  # whatever is computed once and then remembered is out of the way now
        config = json.loads(self.model.config.to_json_string(False))
        facts = [
            (transformers.__version__, repr(self.model)),
            [plain_values(x) | _WHEREVER_IT_LIES for x in map(vars, modules)],
            config | _WHEREVER_IT_LIES,
            digest_of_code(run, map(type, modules)),
            digests_of([*self.parameters(), *self.buffers(), *logits]),
        ]
        return hashlib.sha256(ascii(facts).encode()).hexdigest()

    def example_prompt(self) -> list[int]:
        return self._tokens(_KNOWN + _SEQ)[0].tolist()

    def _tokens(self, count: int) -> Tensor:
        vocabulary = self.model.get_input_embeddings().weight.shape[0]
        return (torch.arange(count)[None] * 7 + 3) % vocabulary

    @contextmanager
    def _running(self, how: str) -> Iterator[None]:
        try:
            with torch.no_grad(), quiet():
                yield
        except Exception as error:
            raise self.refusal(f"it fails {how} ({error})") from error

    def refusal(self, why: str) -> CompileError:
        return CompileError(
            f"Cannot generate with a {type(self.model).__name__}: {why}.\n"
            "Choose a decoder whose layers attend over a key-value cache."
        )


def _marker(count: int) -> Tensor:
    return torch.zeros(count + 1, dtype=torch.bool)
