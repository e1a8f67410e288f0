"""Backs a `DynamicCache` of transformers with the buffers that the compiled step writes.

The cache stays what it was, and the keys and values of its layers are views. Whoever changes it, as
by `crop` or `copy.deepcopy`, gives the layers other tensors, which the next step copies in.
"""

from collections.abc import Mapping, Sequence
from operator import is_
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from transformers.cache_utils import (
    Cache,
    DummyLayer,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)

from ...errors import InputError
from ...runtime.call.arrays import to_torch
from .buffers import Buffers, Layout
from .step import held_by, set_layers

# Growing copies all that is there, so a short answer should not need it.
_LEAST_ROOM_AHEAD = 64


def has_only_keys_and_values(cache: Cache) -> bool:
    return all(
        type(x) in (DynamicLayer, DynamicSlidingWindowLayer, DummyLayer) for x in cache.layers
    )


def parts_of(cache: Cache) -> tuple[Cache, Cache | None]:
    """The self-attention cache, and the cross-attention cache or None."""
    if isinstance(cache, EncoderDecoderCache):
        return cache.self_attention_cache, cache.cross_attention_cache
    return cache, None


def windows_of(cache: Cache) -> dict[int, int]:
    layers: Any = cache.layers
    return {n: x.sliding_window for n, x in enumerate(layers) if getattr(x, "is_sliding", False)}


def empty_cache(config: Any, windows: Mapping[int, int]) -> DynamicCache:
    """An empty `DynamicCache` in which only the layers in `windows` are sliding.

    The caller's cache has no sliding layers if it was made without the configuration.
    """
    cache = DynamicCache(config=config)
    for n in windows_of(cache).keys() - windows.keys():
        cache.layers[n] = DynamicLayer()
    return cache


class Storage:
    """The buffers behind one cache."""

    def __init__(self, layouts: Sequence[Layout], batch: int) -> None:
        self.buffers, self.filled = Buffers(layouts, batch), 0
        self._wholes: list[torch.Tensor] = []
        self._shown: list[torch.Tensor] = []

    @staticmethod
    def behind(cache: Cache) -> "Storage | None":
        """The storage behind `cache`, or None if it is new or was changed since the last step."""
        storage, held = _STORAGES.get(cache), held_by(cache)
        is_same = (
            storage and len(held) == len(storage._shown) and all(map(is_, held, storage._shown))
        )
        return storage if is_same else None

    @staticmethod
    def of(cache: Cache, layouts: Sequence[Layout], batch: int, count: int) -> "Storage":
        """The storage behind `cache`, or a new one with its contents and room for `count` more."""
        storage = Storage.behind(cache)
        if storage is None or storage.buffers.batch != batch:
            storage = _STORAGES[cache] = Storage(layouts, batch)
            storage._copy_in(held_by(cache), cache.get_seq_length(), count)
        return storage

    def reserve(self, count: int) -> None:
        room = self.buffers.room
        self.buffers.reserve(count, self.filled)
        if self.buffers.room != room:
            self._wholes = list(map(to_torch, self.buffers.arrays))

    def _copy_in(self, held: Sequence[torch.Tensor], known: int, count: int) -> None:
        self.reserve(known + count + _LEAST_ROOM_AHEAD)
        arrays, self.filled = self.buffers.arrays, known
        fits = len(held) == len(arrays) and all(
            (x.shape[:2], x.shape[3:]) == (array.shape[:2], array.shape[3:]) and x.shape[2] <= known
            for x, array in zip(held, arrays, strict=True)
        )
        if known and not fits:
            raise InputError(
                f"The cache holds {len(held)} tensors like {list(held[0].shape)}, but this call "
                f"needs {len(arrays)} for a batch of {self.buffers.batch}.\n"
                "Pass a cache that this model has filled for the same sequences, or an empty one."
            )
        for tensor, whole in zip(held if known else (), self._wholes, strict=False):
            whole[:, :, known - tensor.shape[2] : known] = tensor.detach()

    def show(self, cache: Cache, counts: Sequence[int]) -> None:
        """Set the cache's layers to views of the filled positions."""
        filled = self.filled
        layers: Any = cache.layers
        firsts = [0] * len(counts)
        for n, window in windows_of(cache).items():
            layers[n].cumulative_length = filled
            firsts[n] = 0 if layers[n].record_past else max(filled + 1 - window, 0)
        starts = (first for first, count in zip(firsts, counts, strict=True) for _ in range(count))
        pairs = zip(self._wholes, starts, strict=True)
        self._shown = [whole.narrow(2, first, filled - first) for whole, first in pairs]
        set_layers(cache, counts, self._shown)

    def reorder(self, rows: np.ndarray) -> None:
        """Reorder the batch for beam search: row n becomes the old `rows[n]`.

        Only changed rows are copied, since most beams continue from their own row.
        """
        if len(changed := np.flatnonzero(rows != np.arange(len(rows)))):
            for array in self.buffers.arrays:
                array[changed, :, : self.filled] = array[rows[changed], :, : self.filled]


_STORAGES: WeakKeyDictionary[Cache, Storage] = WeakKeyDictionary()
