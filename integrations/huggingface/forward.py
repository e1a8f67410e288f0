"""The `forward` and the `generate` of an accelerated model of transformers."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache

from ...errors import CompileError, InputError
from ...runtime.arrays import from_torch, to_torch
from ..acceleration.calls import take_apart
from ..acceleration.forward import Compiled, CompiledForward, checked_only_once
from ..acceleration.gradients import refuse_backward, refuse_training
from ..acceleration.methods import Replacement
from .buffers import Layout, forgotten_at, markers_of
from .caches import Storage, arrays_in, has_only_keys_and_values, set_layers, windows_of
from .interface import Interface
from .returned_caches import with_caches, with_contents
from .rotary import make_scaling_traceable
from .step_compiler import Output, StepCompiler, first_token

_CACHE_NAMES = "cache", "past_key_values"


def adapt(modules: Sequence[Any]) -> dict[Any, type[CompiledForward]]:
    """Prepares the modules of a copy. Returns those that need a `forward` of another kind."""
    make_scaling_traceable(modules)
    models: Any = [x for x in modules if isinstance(x, transformers.PreTrainedModel)]
    for model in (x for x in models if x.can_generate()):
        model.generate = Generate(model)
        if not hasattr(model, ReorderCache.NAME):
            setattr(model, ReorderCache.NAME, ReorderCache(model))
        # The step's cache is of a fixed size as it is, and gives the same results.
        if model.generation_config.cache_implementation in ("static", "hybrid", "sliding_window"):
            model.generation_config.cache_implementation = None
    return dict.fromkeys(models, ModelForward)


class Generate(Replacement):
    NAME = "generate"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with checked_only_once():
            return self.__wrapped__(*args, **kwargs)


class ReorderCache(Replacement):
    """Beam search calls it after each step, in place of the cache's own, which would copy all."""

    NAME = "_reorder_cache"

    def __call__(self, cache: Cache, rows: torch.Tensor) -> Cache:
        own, _ = _parts_of(cache)  # the beams of one sequence have equal keys from the encoder
        if (storage := Storage.behind(own)) is None:
            cache.reorder_cache(rows)  # pyright: ignore[reportArgumentType]
        else:
            storage.reorder(rows.numpy())
        return cache


def _parts_of(cache: Cache) -> tuple[Cache, Cache | None]:
    if isinstance(cache, EncoderDecoderCache):
        return cache.self_attention_cache, cache.cross_attention_cache
    return cache, None


@dataclass(frozen=True)
class _Step:
    """What is kept of a `StepCompiler`, without its copy of the model."""

    compiled: Compiled
    cross_attention: Compiled | None
    input_names: Sequence[str]
    windows: Sequence[int]
    layouts: Sequence[Layout]
    counts: Sequence[int]
    cross_counts: Sequence[int]
    output: Output


class ModelForward(CompiledForward):
    """A call with a key-value cache runs the step. Any other is compiled like any module's."""

    def _start_over(self) -> None:
        super()._start_over()
        self._steps: dict[Hashable, _Step] = {}

    @cached_property
    def _interface(self) -> Interface:
        return Interface.of(self.module)

    def wrapped(self, module: torch.nn.Module) -> torch.nn.Module:
        wrapper = super().wrapped(module)
        wrapper.register_forward_hook(with_contents)
        return wrapper

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(self._interface.parameters, args, strict=False), **kwargs)
        caches = [named.pop(name, None) for name in _CACHE_NAMES]
        if (cache := next((x for x in caches if x is not None), None)) is None:
            return with_caches(super().__call__(*args, **kwargs), self.module.config)
        own, cross = self._checked_parts(cache)
        arguments = self._in_one_form(named, own.get_seq_length())
        form = take_apart(arguments, tensors := list[Any]())
        refuse_training(self.module, tensors)
        step = self._step_for(form, arguments, tensors, windows_of(own))
        inputs = dict(zip(step.input_names, tensors, strict=True))
        results = self._take(step, inputs, own, cross)
        if isinstance(cache, EncoderDecoderCache):
            cache.is_updated = {n: bool(count) for n, count in enumerate(step.cross_counts)}
        refuse_backward(results, self.module, tensors)
        return step.output.of(results, inputs, cache)

    def _checked_parts(self, cache: Any) -> tuple[Cache, Cache | None]:
        own, cross = _parts_of(cache)
        if type(own) is not DynamicCache or (cross is not None) != self._interface.has_encoder:
            wanted = "an EncoderDecoderCache of DynamicCaches"
            raise InputError(
                f"The cache is a {type(own).__name__}, but compiled code works in "
                f"{wanted if self._interface.has_encoder else 'a DynamicCache'}.\n"
                "Pass one, or leave the cache and cache_implementation out."
            )
        if not has_only_keys_and_values(own):
            raise CompileError(
                f"Cannot generate with a {type(self.module).__name__}: some of its layers keep "
                "more than keys and values.\nPass use_cache=False, or use the original model."
            )
        return own, cross

    def _in_one_form(self, named: Mapping[str, Any], known: int) -> dict[str, Any]:
        """A single prompt and a padded batch are to run the same function."""
        interface = self._interface
        arguments = {name: x for name, x in named.items() if x is not None}
        batch, count = interface.tokens_in(arguments).shape[:2]
        if not interface.has_encoder and interface.mask in interface.parameters:
            arguments.setdefault(interface.mask, torch.ones(batch, known + count, dtype=torch.long))
        shape = tuple(getattr(mask := arguments.get(interface.mask), "shape", ()))
        if mask is not None and shape != (batch, known + count):
            raise InputError(
                f"{interface.mask} has the shape {list(shape)}, but a cache of {known} positions "
                f"and {count} new tokens need [{batch}, {known + count}].\nPass such a mask."
            )
        if (positions := arguments.get(interface.positions)) is not None:
            arguments[interface.positions] = positions.expand(*positions.shape[:-2], batch, -1)
        return dict(sorted(arguments.items()))

    def _step_for(
        self, form: Hashable, arguments: Any, tensors: Sequence[Any], windows: Mapping[int, int]
    ) -> _Step:
        any_sizes = form, *windows.items()
        these_sizes = any_sizes, *(x.shape for x in tensors)

        def found() -> _Step | None:
            keys = (key for key in (any_sizes, these_sizes) if self.up_to_date(key))
            return next((self._steps[key] for key in keys), None)

        if (step := found()) is not None:
            return step
        with self.compiling():
            if (step := found()) is not None:
                return step
            compiler = StepCompiler(self.eager_module(), arguments, windows)
            key, form = any_sizes if compiler.takes_any_sizes else these_sizes, compiler.step
            cross = None
            if form.cross_counts is not None:
                cross = self.tied(compiler.compiled_cross_attention(self.options))
            compiled = self.tied(compiler.compiled(self.options))
            facts = form.windows, compiler.layouts, form.counts, form.cross_counts or []
            self._steps = {x: step for x, step in self._steps.items() if x in self._compiled}
            step = self._steps[key] = _Step(
                compiled, cross, form.input_names, *facts, compiler.output
            )
            self._compiled[key] = [compiled, *[cross] * (cross is not None)]
            return step

    def _take(
        self, step: _Step, inputs: Mapping[str, torch.Tensor], own: Cache, cross: Cache | None
    ) -> list[torch.Tensor]:
        """Arrays, unlike tensors, take the function's quickest path."""
        interface = self._interface
        arrays = {name: np.ascontiguousarray(from_torch(x)) for name, x in inputs.items()}
        if cross is not None and step.cross_attention is not None and not cross.get_seq_length():
            made = self.run(step.cross_attention, first_token(arrays, interface))
            set_layers(cross, step.cross_counts, _as_tensors(made))
        batch, count = interface.tokens_in(arrays).shape[:2]
        storage = Storage.of(own, step.layouts, batch, count)
        if (mask := arrays.get(interface.mask)) is not None:
            arrays[interface.mask] = wide = np.zeros((batch, storage.buffers.room), mask.dtype)
            wide[:, : mask.shape[1]] = mask
        markers = markers_of(storage.filled, forgotten_at(storage.filled, step.windows))
        kept = storage.buffers.arrays
        results = self.run(step.compiled, arrays, markers, kept, arrays_in(cross) if cross else [])
        storage.show(own, step.counts, count)
        return _as_tensors(results)


def _as_tensors(results: Sequence[Any]) -> list[torch.Tensor]:
    return [x if torch.is_tensor(x) else to_torch(x) for x in results]
