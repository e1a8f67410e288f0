"""A Hugging Face causal model as one step of generation, whatever its architecture.

    step(tokens[1, seq], marker[known + 1], caches) -> the logits after the last token

Each cache is an input of the shape [1, head, room, feature], for the keys or the values of one
layer. Only the marker's length counts: it says how many positions are filled. So the model slices
the cache by sizes, and builds its own masks and positions as it does in transformers.
"""

import hashlib
import inspect
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ...errors import CompileError
from .fingerprint import digests_of
from .recipes import Recipe

# No two are equal, or export could take them for one size.
_SEQ, _KNOWN, _ROOM = 5, 6, 19


class _Layer(DynamicLayer):
    def __init__(self, caches: Sequence[Tensor], known: int) -> None:
        super().__init__()
        self.caches, self.filled, self.is_initialized = caches, known, True

    def get_seq_length(self) -> int:
        return self.filled

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        start, count = self.filled, key_states.shape[2]
        self.filled = start + count
        for cache, new in zip(self.caches, (key_states, value_states), strict=True):
            cache.narrow(2, start, count).copy_(new)
        return tuple(cache.narrow(2, 0, self.filled) for cache in self.caches)


class Step(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, taken = model, inspect.signature(model.forward).parameters
        self.cache_parameter = "cache" if "cache" in taken else "past_key_values"
        self.options = {"use_cache": True} | {x: 1 for x in ["logits_to_keep"] if x in taken}
        self.layers = self._observed_shapes()
        self.caches = [shape for layer in self.layers for shape in layer]
        """The heads and the features of each."""
        self.eval()

    def forward(self, tokens: Tensor, marker: Tensor, caches: Sequence[Tensor]) -> Tensor:
        known, given = marker.shape[0] - 1, iter(caches)
        layers: Any = [_Layer([*islice(given, len(layer))], known) for layer in self.layers]
        return self._logits(tokens, Cache(layers=layers))

    def _logits(self, tokens: Tensor, cache: Cache) -> Tensor:
        given = {"input_ids": tokens, self.cache_parameter: cache, **self.options}
        return self.model(**given).logits[0, -1]

    @torch.no_grad()
    def _observed_shapes(self) -> list[list[tuple[int, int]]]:
        """The heads and the features of what each layer keeps."""
        try:
            cache = DynamicCache(config=self.model.config)
            self._logits(torch.ones(1, _SEQ, dtype=torch.int64), cache)
        except Exception as error:
            raise self._refusal(f"it fails with a key-value cache ({error})") from error
        layers: Any = cache.layers
        if any(type(x) not in (DynamicLayer, DynamicSlidingWindowLayer) for x in layers):
            raise self._refusal("some of its layers keep more than keys and values")
        kept = [[] if x.keys is None else [x.keys, x.values] for x in layers]
        if not any(kept) or any(x.ndim != 4 for pair in kept for x in pair):
            raise self._refusal("it keeps no keys and values by head and position")
        return [[(x.shape[1], x.shape[3]) for x in pair] for pair in kept]

    @torch.no_grad()
    def recipe(self) -> Recipe:
        """Only after two steps have given what the model gives for all their tokens at once."""
        tokens = self._tokens()
        caches = [torch.zeros(1, heads, _ROOM, n) for heads, n in self.caches]
        second = tokens[:, _KNOWN:].clone(), torch.zeros(_KNOWN + 1, dtype=torch.bool), caches
        try:
            self(tokens[:, :_KNOWN], torch.zeros(1, dtype=torch.bool), caches)
            ours, theirs = self(*second), self.model(input_ids=tokens).logits[0, -1]
        except Exception as error:
            raise self._refusal(f"it fails with a cache of a fixed size ({error})") from error
        largest = float(theirs.nan_to_num(0, 0, 0).abs().max())
        if not torch.allclose(ours, theirs, rtol=0, atol=1e-3 * largest):
            raise self._refusal("its results change when it takes its tokens in two steps")
        return Recipe(self, second, None, [{1: "seq"}, {0: "marker"}, [{2: "room"}] * len(caches)])

    @torch.no_grad()
    def identity(self) -> str:
        """What the exported graph follows from. Export would take most of a warm start.

        The model's code is all from transformers. Its logits would show if that were patched.
        """
        classes = dict.fromkeys(type(module) for module in self.model.modules())
        files = dict.fromkeys(map(inspect.getfile, classes))
        tensors = [*self.model.parameters(), *self.model.buffers()]
        tensors.append(self.model(input_ids=self._tokens()).logits)
        facts = [
            (transformers.__version__, repr(self.model), self.model.config.to_json_string(False)),
            [Path(file).read_bytes() for file in files],
            digests_of(tensors),
        ]
        return hashlib.sha256(ascii(facts).encode()).hexdigest()

    def _tokens(self) -> Tensor:
        vocabulary = self.model.get_input_embeddings().weight.shape[0]
        return (torch.arange(_KNOWN + _SEQ)[None] * 7 + 3) % vocabulary

    def _refusal(self, why: str) -> CompileError:
        return CompileError(
            f"Cannot generate with a {type(self.model).__name__}: {why}.\n"
            "Choose a decoder whose layers attend over a key-value cache."
        )
