"""Runs the compiled step on a cache of transformers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import Cache

from ...runtime.call.arrays import from_torch, to_torch
from .buffers import Layout
from .caches import Storage, parts_of
from .interface import Interface
from .outputs import Output
from .step import held_by, set_layers


@dataclass(frozen=True)
class CompiledStep:
    """A compiled step and the facts needed to call it, without the `StepCompiler`'s model copy."""

    run: Callable[..., Sequence[Any]]
    run_cross_attention: Callable[..., Sequence[Any]] | None
    interface: Interface
    input_names: Sequence[str]
    windows: Sequence[int]
    layouts: Sequence[Layout]
    counts: Sequence[int]
    cross_counts: Sequence[int]
    output: Output


class Decoding:
    """One call of the model, which may be followed by further ones that differ only in the token.

    It holds arrays, since they take the function's quickest path.
    """

    def __init__(self, step: CompiledStep, tensors: Sequence[torch.Tensor], cache: Any) -> None:
        self._step, self.tensors, self._cache = step, tensors, cache
        self._inputs = dict(zip(step.input_names, tensors, strict=True))
        self._arrays = {name: _dense(x) for name, x in self._inputs.items()}
        self._own, cross = parts_of(cache)
        self._cross = [] if cross is None else self._keys_of_the_encoder(cross)
        batch, self._count = step.interface.tokens_in(self._arrays).shape[:2]
        self._storage = Storage.of(self._own, step.layouts, step.windows, batch, self._count)

    def _keys_of_the_encoder(self, cross: Cache) -> list[np.ndarray]:
        step = self._step
        if step.run_cross_attention is not None and not cross.get_seq_length():
            made = step.run_cross_attention(step.interface.first_token(self._arrays))
            set_layers(cross, step.cross_counts, _as_tensors(made))
            self._cache.is_updated = {n: bool(x) for n, x in enumerate(step.cross_counts)}
        return list(map(_dense, held_by(cross)))

    def take(self) -> list[torch.Tensor]:
        """Runs the step, and gives the tensors that it computes."""
        step, storage, arrays = self._step, self._storage, self._arrays
        markers = storage.advance(self._count)
        room, mask = storage.buffers.room, arrays.get(step.interface.mask)
        if mask is not None and mask.shape[1] != room:  # each later token is seen
            arrays[step.interface.mask] = wide = np.ones((len(mask), room), mask.dtype)
            wide[:, : mask.shape[1]] = mask
        results = step.run(arrays, markers, storage.buffers.arrays, self._cross)
        storage.filled += self._count
        return _as_tensors(results)

    def go_on(self, tokens: np.ndarray) -> None:
        """Set `tokens`, one per sequence, as the next input, after a call with one token each."""
        interface, arrays = self._step.interface, self._arrays
        arrays[interface.ids] = tokens[:, None].astype(arrays[interface.ids].dtype)
        for name in filter(interface.counts_positions, self._step.input_names):
            arrays[name] = arrays[name] + 1

    def finish(self) -> None:
        """Update the transformers cache with the positions that the steps have added."""
        self._storage.show(self._own, self._step.counts)

    def output_of(self, results: Sequence[torch.Tensor]) -> Any:
        return self._step.output.of(results, self._inputs, self._cache)


def _dense(tensor: torch.Tensor) -> np.ndarray:
    return np.asarray(from_torch(tensor), order="C")


def _as_tensors(results: Sequence[Any]) -> list[torch.Tensor]:
    return [x if torch.is_tensor(x) else to_torch(x) for x in results]
