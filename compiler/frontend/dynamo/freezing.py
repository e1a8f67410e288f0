"""Tells whether the weights that were compiled into a graph are still the model's.

A tensor's version counter is not enough. Fused optimisers and BatchNorm's statistics leave it as it
is, and so does a write through `.data` or NumPy, or from another process. So the memory is watched.
"""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ....errors import CompileError
from ....runtime.threads.pool import check_threads
from ....runtime.threads.quotas import usable_cores
from ....runtime.watch.digests import Span
from ....runtime.watch.watching import Watch
from ..fx.storage import is_wrapper, plain_tensors_in
from ..torch_compat import version_of


class FrozenWeights:
    def __init__(self, weights: Mapping[int, torch.Tensor], threads: int | None) -> None:
        """Starts watching `weights`, keyed by argument index. Create this before compiling."""
        check_threads(threads, CompileError)
        self._weights = [(n, weakref.ref(x), _stamp(x)) for n, x in weights.items()]
        parts = (x for weight in weights.values() for x in plain_tensors_in(weight))
        spans = [_span_of(part) for part in parts if _has_memory(part)]
        self._watch = Watch(spans, threads or usable_cores()) if spans else None

    @property
    def are_orphaned(self) -> bool:
        return any(weight() is None for _, weight, _ in self._weights)

    def are_stale(self, args: Sequence[Any]) -> bool:
        if any(x() is not args[n] or _stamp(args[n]) != stamp for n, x, stamp in self._weights):
            return True  # and the watched memory may be gone
        return self._watch is not None and self._watch.has_changed()


def _stamp(weight: torch.Tensor) -> object:
    if is_wrapper(weight):
        return list(map(_stamp, plain_tensors_in(weight)))
    return weight.data_ptr(), version_of(weight)


def _has_memory(weight: torch.Tensor) -> bool:
    """Whether the weight has CPU memory to watch. `compile` reports one on another device."""
    return weight.is_cpu and weight.numel() > 0 and weight.data_ptr() != 0


def _span_of(weight: torch.Tensor) -> Span:
    steps = zip(weight.shape, weight.stride(), strict=True)
    last = sum((size - 1) * stride for size, stride in steps)
    return weight.data_ptr(), weight.data_ptr() + (last + 1) * weight.itemsize
