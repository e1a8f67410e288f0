"""The `forward` of an accelerated model of transformers."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
import transformers
from transformers.cache_utils import DynamicCache

from ...errors import CompileError, InputError
from ..acceleration.calls import form_of_call
from ..acceleration.forward import CompiledForward
from ..acceleration.gradients import refuse_backward, refuse_training
from .caches import has_only_keys_and_values, parts_of, windows_of
from .decoding import CompiledStep, Decoding
from .generate import replace_methods
from .interface import KEPT, Interface
from .padding import is_private_encoder, kept_tokens, masks_its_source, zero_padding
from .returned_caches import with_caches, with_contents
from .rotary import make_scaling_traceable
from .step_compiler import StepCompiler

_CACHE_NAMES = "cache", "past_key_values"
# These are meant for `generate`, which leaves them among the arguments of each step.
_HANDED_ON = "tokenizer", "assistant_tokenizer"


def adapt(modules: Sequence[Any]) -> dict[Any, type[CompiledForward]]:
    """Prepares the modules of a copy. Returns those that need a `forward` of another kind."""
    make_scaling_traceable(modules)
    models: Any = [x for x in modules if isinstance(x, transformers.PreTrainedModel)]
    for model in (x for x in models if x.can_generate()):
        replace_methods(model)
        # The step's cache is of a fixed size as it is, and gives the same results.
        if model.generation_config.cache_implementation in ("static", "hybrid", "sliding_window"):
            model.generation_config.cache_implementation = None
    return dict.fromkeys(models, ModelForward)


class ModelForward(CompiledForward):
    """The `forward` of a transformers model. A call with a key-value cache runs the step.

    Any other call is compiled like that of any module.
    """

    module: Any

    def _forget(self) -> None:
        super()._forget()
        self._steps: dict[Hashable, CompiledStep] = {}
        self._masks_its_source: bool | None = None

    @cached_property
    def _interface(self) -> Interface:
        return Interface.of(self.module)

    def masks_its_source(self) -> bool:
        if self._masks_its_source is None:
            with self.compiling():
                self._masks_its_source = masks_its_source(self.eager_module())
        return self._masks_its_source

    def purpose(self) -> Hashable:
        return is_private_encoder(self.module)

    def wrapped(self, module: torch.nn.Module) -> torch.nn.Module:
        wrapper = super().wrapped(module)
        if self.purpose():
            wrapper.register_forward_hook(zero_padding, with_kwargs=True)
        wrapper.register_forward_hook(with_contents)
        return wrapper

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for name in _HANDED_ON:
            if name not in self._interface.parameters:
                kwargs.pop(name, None)
        if (decoding := self.decoding(args, kwargs)) is None:
            return with_caches(super().__call__(*args, **kwargs), self.module.config)
        results = decoding.take()
        decoding.finish()
        refuse_backward(results, self.module, decoding.tensors)
        output = decoding.output_of(results)
        if count := _several_logits(kwargs):
            if isinstance(output, tuple):
                return output[0][:, -count:], *output[1:]
            output.logits = output.logits[:, -count:]
        return output

    def decoding(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Decoding | None:
        """The `Decoding` for a call with a key-value cache, or None for a call without one."""
        named = dict(zip(self._interface.parameters, args, strict=False), **kwargs)
        caches = [named.pop(name, None) for name in _CACHE_NAMES]
        if (cache := next((x for x in caches if x is not None), None)) is None:
            return None
        self._check(cache)
        named.setdefault("return_dict", self.module.config.return_dict)
        if _several_logits(kwargs):  # assisted search asks for another number in each call
            named["logits_to_keep"] = 0
        arguments = self._in_one_form(named, cache.get_seq_length())
        form = form_of_call(arguments, tensors := list[Any]())
        refuse_training(self.module, tensors)
        step = self._step_for(form, arguments, tensors, windows_of(parts_of(cache)[0]))
        return Decoding(step, tensors, cache)

    def _check(self, cache: Any) -> None:
        own, cross = parts_of(cache)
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

    def _in_one_form(self, named: Mapping[str, Any], known: int) -> dict[str, Any]:
        """Normalise the arguments, so that a single prompt and a padded batch run one function."""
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
        if not interface.has_encoder and mask is not None and arguments.get("logits_to_keep") == 1:
            arguments[KEPT] = kept_tokens(self.module, mask[:, known:])
        if (positions := arguments.get(interface.positions)) is not None:
            arguments[interface.positions] = positions.expand(*positions.shape[:-2], batch, -1)
        return dict(sorted(arguments.items()))

    def _step_for(
        self, form: Hashable, arguments: Any, tensors: Sequence[Any], windows: Mapping[int, int]
    ) -> CompiledStep:
        any_sizes = form, *windows.items()
        these_sizes = any_sizes, *(x.shape for x in tensors)

        def found() -> CompiledStep | None:
            keys = (key for key in (any_sizes, these_sizes) if self.up_to_date(key))
            return next((self._steps.get(key) for key in keys), None)

        if (step := found()) is not None:
            return step
        with self.compiling():
            if (step := found()) is not None:
                return step
            compiler = StepCompiler(self.eager_module(), arguments, windows)
            compiler.follow(self.options)
            return self._compile_step(
                compiler, any_sizes if compiler.takes_any_sizes else these_sizes
            )

    def _compile_step(self, compiler: StepCompiler, key: Hashable) -> CompiledStep:
        step, compiled = compiler.step, [self.tied(compiler.compiled(self.options))]
        if step.cross_counts is not None:
            compiled.append(self.tied(compiler.compiled_cross_attention(self.options)))
        self._steps[key] = made = CompiledStep(
            partial(self.run, compiled[0]),
            partial(self.run, compiled[1]) if compiled[1:] else None,
            step.interface,
            step.input_names,
            step.windows,
            compiler.layouts,
            step.counts,
            step.cross_counts or [],
            compiler.output,
        )
        self._compiled[key] = compiled
        return made


def _several_logits(kwargs: Mapping[str, Any]) -> int:
    """`logits_to_keep` if it asks for more than one position and there are no labels, or else 0."""
    count = kwargs.get("logits_to_keep")
    return count if type(count) is int and count > 1 and kwargs.get("labels") is None else 0
