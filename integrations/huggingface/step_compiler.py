"""Observes what a decoder keeps and returns, and compiles its step on examples of small sizes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from operator import sub
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache

from ...compiler.compiled import CompiledFunction
from ...compiler.driver import Options, compile_recipe
from ...compiler.frontend.capture.examples import own_copy, resized
from ...compiler.frontend.capture.whole_slices import whole_slices_allowed
from ...compiler.frontend.recipes import Recipe
from ...compiler.frontend.torch_compat import pytree
from ...errors import CompileError
from ...runtime.call.arrays import from_torch
from .buffers import SPARE, Layout, forgotten_at, markers_of
from .caches import empty_cache, has_only_keys_and_values
from .identity import identity_of
from .interface import KEPT
from .narrow_caches import narrow_dtypes
from .outputs import Output, computed
from .pretrained import quiet
from .step import CrossAttention, Step, held_by, tensors_of

# No two sizes are equal, or export could take them for one.
_BATCH, _SEQ, _KNOWN, _SOURCE = 2, 5, 8, 12
# The tolerance, relative to the largest value in a result.
_ROUNDING = {torch.float16: 2e-2, torch.bfloat16: 1e-1}


class StepCompiler:
    """Compiles a model's decoding step. `model` is run several times, so it should be a copy."""

    def __init__(
        self, model: Any, arguments: Mapping[str, Any], windows: Mapping[int, int]
    ) -> None:
        self.model, self.step = model, Step(model, arguments, windows)
        self._arguments, self._interface = arguments, self.step.interface
        tensors = filter(torch.is_tensor, pytree.tree_leaves(dict(arguments)))
        self._given = dict(zip(self.step.input_names, tensors, strict=True))
        self._axes, self._sizes = self._axes_and_sizes()
        self._caches: list[Tensor] = []
        self._cross: list[Tensor] = []
        self.output = self._observe()

    @property
    def takes_any_sizes(self) -> bool:
        return all(self._axes.values())

    @property
    def layouts(self) -> list[Layout]:
        step = self.step
        windows = (step.layer_windows.get(n) for n, x in enumerate(step.counts) for _ in range(x))
        return [
            Layout(x.shape[1], x.shape[3], from_torch(x).dtype, window)
            for x, window in zip(self._caches, windows, strict=True)
        ]

    def _axes_and_sizes(self) -> tuple[dict[str, dict[int, str]], dict[str, int]]:
        """The dynamic axes of each input, and the example's value for each size.

        An unknown tensor, such as a picture, may depend on the tokens, so with one the sizes stay
        as they were given.
        """
        axes = {name: self._interface.axes_of(name, x.ndim) for name, x in self._given.items()}
        given = {
            size: self._given[name].shape[axis]
            for name, named in axes.items()
            for axis, size in (named or {}).items()
        }
        if given.get("source_mask", -1) == given.get("source"):
            axes["attention_mask"] = {0: "batch", 1: "source"}
        sizes = {"batch": _BATCH, "seq": _SEQ, "source": _SOURCE, "source_mask": 2 * _SOURCE + 1}
        if None in axes.values():
            sizes = given
            axes = {x: {1: "room"} if x == self._interface.mask else {} for x in axes}
        sizes["room"] = 2 * _KNOWN + sizes["seq"] + SPARE
        return {name: named or {} for name, named in axes.items()}, sizes

    def _inputs(self, known: int, count: int) -> dict[str, Tensor]:
        """Example inputs for `count` tokens after `known`, with transformers' mask length."""
        sizes, inputs = self._sizes | {"seq": count, "room": known + count}, dict[str, Tensor]()
        for name, given in self._given.items():
            axes = self._axes[name]
            example = resized(
                given, [sizes.get(axes.get(n, ""), x) for n, x in enumerate(given.shape)]
            )
            if axes and name.endswith("mask"):
                example = torch.ones_like(example)
            elif axes and self._interface.counts_positions(name):
                example = (torch.arange(count) + known).expand_as(example).to(given.dtype)
            elif axes and name.endswith("input_ids"):
                example = self.tokens(example.numel(), known).view_as(example).to(given.dtype)
            inputs[name] = own_copy(example)
        return inputs

    def tokens(self, count: int, first: int = 0) -> Tensor:
        vocabulary = self.model.config.get_text_config(decoder=True).vocab_size
        return ((torch.arange(count) + first) * 7 + 3) % vocabulary

    def _observe(self) -> Output:
        """Run the model with transformers' cache to learn its layout, and check the step agrees."""
        step, own, cross = self.step, empty_cache(self.model.config, self.step.layer_windows), None
        cache: Cache = own
        if self._interface.has_encoder:
            cache = EncoderDecoderCache(own, cross := DynamicCache())
        known = _KNOWN if self.takes_any_sizes else 0
        with self.running("with a key-value cache"):
            if known:
                step.output(self._inputs(0, known), cache)
            inputs = self._inputs(known, self._sizes["seq"])
            theirs = step.output(inputs, cache)
            output = Output.like(theirs, inputs)
        if not has_only_keys_and_values(own):
            raise self.refusal("some of its layers keep more than keys and values")
        kept = held_by(own)
        if not kept or any(x.ndim != 4 for x in kept):
            raise self.refusal("it keeps no keys and values by head and position")
        step.counts = list(map(len, tensors_of(own)))
        self._caches = [x.new_zeros(*x.shape[:2], self._sizes["room"], x.shape[3]) for x in kept]
        if cross is not None:
            step.cross_counts = list(map(len, tensors_of(cross)))
            self._cross = list(map(own_copy, held_by(cross)))
        with self.running("with a cache of a fixed size"):
            if known:
                step(*self._example(0, known))
            ours = step(*self._example(known, self._sizes["seq"]))
        if not _are_close(ours, computed(theirs, inputs)):
            raise self.refusal("its results change with a cache of a fixed size")
        if KEPT in inputs and self.takes_any_sizes:
            self._drop_padding_if_masked()
        return output

    def _drop_padding_if_masked(self) -> None:
        """A model that takes a mask promises not to attend where it is 0. Not all keep that."""
        inputs, *rest = self._example(_KNOWN, self._sizes["seq"])
        inputs[self._interface.mask][:, _KNOWN] = inputs[KEPT][:, 0] = 0
        with self.running("with padding"):
            kept = self.step(inputs, *rest)
            self.step.drops_padding = True
            self.step.drops_padding = all(map(torch.equal, self.step(inputs, *rest), kept))

    def follow(self, options: Options) -> None:
        """Chooses the dtypes of the caches for a precision. Call it before compiling."""

        def run(caches: Sequence[Tensor]) -> None:
            count = self._sizes["seq"] + _KNOWN * self.takes_any_sizes
            inputs, markers, _, cross = self._example(0, count)
            with self.running("with a cache of a fixed size"):
                self.step(inputs, markers, caches, cross)

        if options.precision != "f32":
            layers, modules = options.layers, self.model.named_modules()
            kept = {module for name, module in modules if layers.root + name in layers.kept}
            dtypes = narrow_dtypes(self.model, self._caches, run, kept)
            self._caches = list(map(Tensor.to, self._caches, dtypes))

    def _example(self, known: int, count: int) -> tuple[Any, ...]:
        inputs, mask = self._inputs(known, count), self._interface.mask
        if mask in inputs:
            inputs[mask] = inputs[mask].new_ones(len(inputs[mask]), self._sizes["room"])
        forgotten = forgotten_at(known, self.step.windows)
        markers = markers_of(known, forgotten, stale=forgotten)
        return inputs, list(map(torch.from_numpy, markers)), self._caches, self._cross

    def recipe(self) -> Recipe:
        """The examples and dynamic shapes for compiling the step, with real keys and values.

        A lower precision is measured on these examples, and after keys of zeros a trained model
        magnifies any rounding many times.
        """
        inputs, _, caches, cross = self._example(_KNOWN, self._sizes["seq"])
        forgotten = [2 + n for n in range(len(self.step.windows))]
        counts = [*accumulate(forgotten), *forgotten, max(_KNOWN - sum(forgotten), 1)]
        markers = [torch.zeros(count + 1, dtype=torch.bool) for count in counts]
        batch = {0: "batch"} if self.takes_any_sizes else {}
        source = {2: "source"} if self.takes_any_sizes else {}
        shapes = [
            dict(self._axes),
            [{0: name} for name in self._marker_names()],
            [batch | {2: _room_of(x.window)} for x in self.layouts],
            [batch | source] * len(cross),
        ]
        return Recipe(self.step, (inputs, markers, caches, cross), None, shapes)

    def _marker_names(self) -> list[str]:
        windows = self.step.windows
        return [*(f"{kind}{x}" for kind in ("stale", "forgotten") for x in windows), "marker"]

    def compiled(self, options: Options) -> CompiledFunction:
        identity = self.identity if options.cache and self.takes_any_sizes else None
        windows = self.step.windows

        def leaves_room(sizes: Mapping[str, int]) -> bool:
            counts = [sizes[name] - 1 for name in self._marker_names()]
            *starts, known = accumulate(counts[len(windows) :])
            used = known, *(known - x + stale for x, stale in zip(starts, counts, strict=False))
            rooms = (sizes.get(_room_of(window), math.inf) for window in (None, *windows))
            return min(map(sub, rooms, used)) >= sizes.get("seq", self._sizes["seq"]) + SPARE

        with whole_slices_allowed():
            return compile_recipe(
                self.recipe(), self._named(options, "step"), identity, leaves_room
            )

    def compiled_cross_attention(self, options: Options) -> CompiledFunction:
        """Compile the cross-attention keys and values, as a function of a first token's inputs."""
        identity = f"cross {self.identity}" if options.cache and self.takes_any_sizes else None
        axes = {
            name: {axis: size for axis, size in named.items() if size not in ("seq", "room")}
            for name, named in self._axes.items()
        }
        inputs = self._interface.first_token(self._inputs(0, self._sizes["seq"]))
        recipe = Recipe(CrossAttention(self.model, self._arguments), (inputs,), None, [axes])
        return compile_recipe(recipe, self._named(options, "cross-attention"), identity)

    def _named(self, options: Options, part: str) -> Options:
        return replace(options, name=f"{type(self.model).__name__} {part}")

    @cached_property
    def identity(self) -> str:
        examples = [self._example(_KNOWN, count) for count in (_SEQ, 1)]
        with self.running("with a cache of a fixed size"):
            return identity_of(self.step, examples)

    @contextmanager
    def running(self, how: str) -> Iterator[None]:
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


def _room_of(window: int | None) -> str:
    """The name of the size that the caches with this window have room for."""
    return f"room{window or ''}"


def _are_close(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    def is_close(x: Tensor, y: Tensor) -> bool:
        largest = float(y.double().nan_to_num(0, 0, 0).abs().max()) if y.numel() else 0
        tolerance = _ROUNDING.get(y.dtype, 1e-3) * largest
        return x.shape == y.shape and torch.allclose(x, y, 0, tolerance, equal_nan=True)

    return len(ours) == len(theirs) and all(map(is_close, ours, theirs))
