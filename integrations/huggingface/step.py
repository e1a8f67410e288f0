"""One call of a Hugging Face decoder with a key-value cache, whatever its architecture.

    step(inputs, markers, caches, cross) -> the tensors in the model's output

`inputs` are the tensors among the model's arguments, by name. Each of `caches` has the shape
[batch, head, room, feature], and holds the keys or the values of one layer, perhaps in a narrower
dtype than the model's. The attention mask has the length of that room too. The layers of each
sliding window have a room of their own. `cross` holds the keys and values of an encoder's output,
which are only read.

Only the length of a marker counts, which is one more than a number of positions. The first markers
count the stale entries that each sliding window's caches begin with. The others divide the known
positions at the start of each window. So the model slices the cache by sizes, and builds its own
masks as it does in transformers.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, islice, starmap
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache

from ...compiler.frontend.torch_compat import pytree
from .interface import KEPT, Interface
from .outputs import computed


class _Layer(DynamicLayer):
    def __init__(
        self,
        caches: Sequence[Tensor],
        known: int,
        window: tuple[int, int] | None = None,
        kept: Tensor | None = None,
    ) -> None:
        """`window` has the first position that is seen, and its place in the caches."""
        super().__init__()
        self.caches, self.filled, self.is_initialized = caches, known, True
        self.is_sliding = window is not None
        self.first_seen, self.stale = window or (0, 0)
        self.kept_tokens = kept

    def get_seq_length(self) -> int:
        return self.filled

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.filled - self.first_seen + query_length, self.first_seen

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        seen, count = self.filled - self.first_seen, key_states.shape[2]
        self.filled = self.filled + count
        wholes = []
        for kept, new in zip(self.caches, (key_states, value_states), strict=True):
            if self.kept_tokens is not None:
                new = torch.where(self.kept_tokens[:, None, :, None], new, 0)
            kept.narrow(2, self.stale + seen, count).copy_(within_range(new, kept.dtype))
            whole = kept.narrow(2, self.stale, seen + count)
            wholes.append(whole if whole.dtype == new.dtype else whole.to(new.dtype))
        self.keys, self.values = wholes
        return self.keys, self.values


def within_range(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x`, with the finite numbers clamped that would round to infinity in `dtype`."""
    if x.dtype == dtype:
        return x
    most = torch.finfo(dtype).max
    return torch.where(x.abs() == math.inf, x, x.clamp(-most, most))


def cache_of(layers: Sequence[Any]) -> DynamicCache:
    cache = DynamicCache()
    cache.layers = list(layers)
    return cache


def cache_at(known: int, count: int) -> DynamicCache:
    """A cache of `count` layers that holds no tensors, and only reports the length `known`."""
    return cache_of([_Layer([], known) for _ in range(count)])


def set_layers(cache: Cache, counts: Sequence[int], tensors: Sequence[Tensor]) -> None:
    """Set the keys and values of the cache's layers, without the copy that `update` makes.

    `counts` says how many of the tensors each layer has.
    """
    cache.layers += [DynamicLayer() for _ in range(len(cache.layers), len(counts))]
    given = iter(tensors)
    for layer, count in zip(cache.layers, counts, strict=False):
        if count:
            keys, values = islice(given, count)
            vars(layer).update(keys=keys, values=values, device=keys.device, is_initialized=True)


def tensors_of(cache: Cache) -> list[list[Tensor]]:
    """The keys and the values of each layer, or nothing for one that keeps none."""
    layers: Any = cache.layers
    return [[] if x.keys is None else [x.keys, x.values] for x in layers]


def held_by(cache: Cache) -> list[Tensor]:
    return [x for pair in tensors_of(cache) for x in pair]


class Call(nn.Module):
    """A model with its non-tensor arguments bound."""

    def __init__(self, model: Any, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        self.model, self.interface = model, Interface.of(model)
        self.training = False
        found, self.structure = pytree.tree_flatten_with_path(dict(arguments))
        names = ("_".join(pytree.keystr((x,)).strip(".[]'") for x in path) for path, _ in found)
        leaves = {name: leaf for name, (_, leaf) in zip(names, found, strict=True)}
        self.leaf_names = list(leaves)
        self.constants = {name: x for name, x in leaves.items() if not torch.is_tensor(x)}
        self.input_names = [name for name in leaves if name not in self.constants]

    def output(self, inputs: Mapping[str, Tensor], cache: Cache) -> Any:
        leaves = {**self.constants, **inputs}
        arguments = pytree.tree_unflatten([leaves[x] for x in self.leaf_names], self.structure)
        arguments.pop(KEPT, None)
        # Its own hooks are left out, since they run round the call that this is made for.
        return self.model.forward(**arguments, **{self.interface.cache: cache})


class CrossAttention(Call):
    """Computes the cross-attention keys and values. The rest of the decoder is dead code."""

    def forward(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        self.output(inputs, EncoderDecoderCache(DynamicCache(), cross := DynamicCache()))
        return held_by(cross)


class Step(Call):
    def __init__(
        self, model: Any, arguments: Mapping[str, Any], windows: Mapping[int, int]
    ) -> None:
        """`windows` maps the index of each sliding layer to its window size."""
        super().__init__(model, arguments)
        self.layer_windows = dict(windows)
        self.windows = sorted(set(windows.values()), reverse=True)
        self.counts: list[int] = []
        """The number of cache tensors in each layer. One that shares another layer's has none."""
        self.cross_counts: list[int] | None = None
        self.drops_padding = False

    def forward(
        self,
        inputs: Mapping[str, Tensor],
        markers: Sequence[Tensor],
        caches: Sequence[Tensor],
        cross: Sequence[Tensor],
    ) -> list[Tensor]:
        counts, given = [marker.shape[0] - 1 for marker in markers], iter(caches)
        *starts, known = accumulate(counts[len(self.windows) :])
        windows = dict(zip(self.windows, zip(starts, counts, strict=False), strict=True))
        kept = inputs.get(KEPT) if self.drops_padding else None

        def layer(n: int, count: int) -> _Layer:
            window = windows.get(self.layer_windows.get(n, 0))
            return _Layer([*islice(given, count)], known, window, kept)

        cache: Cache = cache_of(list(starmap(layer, enumerate(self.counts))))
        if self.cross_counts is not None:
            set_layers(of_encoder := DynamicCache(), self.cross_counts, cross)
            cache = EncoderDecoderCache(cache, of_encoder)
        if (mask := self.interface.mask) in inputs:
            length = known + self.interface.tokens_in(inputs).shape[1]
            inputs = {**inputs, mask: inputs[mask].narrow(1, 0, length)}
        return computed(self.output(inputs, cache), inputs)
