"""Backs a `DynamicCache` of transformers with the buffers that the compiled step writes.

The cache stays what it was, and the keys and values of its layers are views. Whoever changes it, as
by `crop` or `copy.deepcopy`, gives the layers other tensors, which the next step copies in.
"""

from collections.abc import Iterable, Mapping, Sequence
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
from .buffers import LEAST_ROOM_AHEAD, Buffers, Layout, forgotten_at
from .step import held_by, set_layers, within_range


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

    def __init__(self, buffers: Buffers) -> None:
        self.buffers, self.filled = buffers, 0
        self._records_past = False
        self._wholes: list[torch.Tensor] = []
        self._wrapped: list[np.ndarray] = []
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
    def of(
        cache: Cache, layouts: Sequence[Layout], windows: Sequence[int], batch: int, count: int
    ) -> "Storage":
        """The storage behind `cache`, or a new one with its contents and room for `count` more."""
        storage = Storage.behind(cache)
        if storage is None or (storage.buffers.batch, storage.buffers.layouts) != (batch, layouts):
            storage = _STORAGES[cache] = Storage(Buffers(layouts, windows, batch))
            storage._copy_in(held_by(cache), cache.get_seq_length(), count)
        storage._records_past = any(getattr(x, "record_past", False) for x in cache.layers)
        return storage

    def advance(self, count: int) -> list[np.ndarray]:
        """Makes room for `count` more positions, and returns the step's markers."""
        self.buffers.advance(self.filled, count, self._dropped())
        return self.buffers.markers(self.filled, forgotten_at(self.filled, self.buffers.windows))

    def _dropped(self) -> list[int]:
        """The first position that each window needs. Assisted search has them keep their past."""
        windows = self.buffers.windows
        if self._records_past:
            return [self.buffers.spans[window].first for window in windows]
        return forgotten_at(self.filled, windows)

    def _views(self, firsts: Iterable[int]) -> list[torch.Tensor]:
        """For each buffer, a view of the filled positions from one of `firsts` on."""
        buffers = self.buffers
        if self._wrapped is not buffers.arrays:
            self._wrapped, self._wholes = buffers.arrays, list(map(to_torch, buffers.arrays))
        return [
            whole.narrow(2, first - buffers.spans[layout.window].first, self.filled - first)
            for whole, layout, first in zip(self._wholes, buffers.layouts, firsts, strict=True)
        ]

    def _copy_in(self, held: Sequence[torch.Tensor], known: int, count: int) -> None:
        buffers, arrays = self.buffers, self.buffers.arrays
        buffers.reserve(known + count + LEAST_ROOM_AHEAD, 0)
        if not known:
            return
        if len(held) != len(arrays) or not all(
            (x.shape[:2], x.shape[3:]) == (array.shape[:2], array.shape[3:]) and x.shape[2] <= known
            for x, array in zip(held, arrays, strict=True)
        ):
            raise InputError(
                f"The cache holds {len(held)} tensors like {list(held[0].shape)}, but this call "
                f"needs {len(arrays)} for a batch of {buffers.batch}.\n"
                "Pass a cache that this model has filled for the same sequences, or an empty one."
            )
        self.filled, firsts = known, [known - x.shape[2] for x in held]
        for window, seen in zip(buffers.windows, forgotten_at(known, buffers.windows), strict=True):
            own = (x for x, y in zip(firsts, buffers.layouts, strict=True) if y.window == window)
            first = min([seen, *own])
            room = known - first + count + LEAST_ROOM_AHEAD
            buffers.place(window, buffers.spans[window].moved(first, first, room))
        for view, tensor in zip(self._views(firsts), held, strict=True):
            view.copy_(within_range(tensor.detach(), view.dtype))

    def show(self, cache: Cache, counts: Sequence[int]) -> None:
        """Set the cache's layers to views of the filled positions."""
        layers: Any = cache.layers
        for n in windows_of(cache):
            layers[n].cumulative_length = self.filled
        firsts = dict(zip([None, *self.buffers.windows], [0, *self._dropped()], strict=True))
        self._shown = self._views(firsts[layout.window] for layout in self.buffers.layouts)
        set_layers(cache, counts, self._shown)

    def reorder(self, rows: np.ndarray) -> None:
        """Reorder the batch for beam search: row n becomes the old `rows[n]`.

        Only changed rows are copied, since most beams continue from their own row.
        """
        if len(changed := np.flatnonzero(rows != np.arange(len(rows)))):
            for span in self.buffers.spans.values():
                used = self.filled - span.first
                for array in span.arrays:
                    array[changed, :, :used] = array[rows[changed], :, :used]


_STORAGES: WeakKeyDictionary[Cache, Storage] = WeakKeyDictionary()
