"""Converts a cache that a model makes and returns to tensors and back, since export cannot."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache

from ...compiler.frontend.torch_compat import pytree
from ...errors import CompileError
from .caches import empty_cache, has_only_keys_and_values, windows_of
from .outputs import leaves_of
from .step import set_layers, tensors_of


@dataclass
class Contents:
    layers: list[list[torch.Tensor]]
    windows: dict[int, int]
    length: int


@dataclass
class BothContents:
    own: Contents
    cross: Contents


def with_contents(_module: Any, _args: Any, output: Any) -> Any:
    """A forward hook, which replaces each cache by what it holds."""
    leaves, structure = leaves_of(output)
    if not any(isinstance(x, Cache) for x in leaves):
        return output
    return pytree.tree_unflatten(list(map(_contents, leaves)), structure)


def _contents(cache: Any) -> Any:
    if isinstance(cache, EncoderDecoderCache):
        return BothContents(
            *map(_contents, (cache.self_attention_cache, cache.cross_attention_cache))
        )
    if not isinstance(cache, Cache):
        return cache
    if type(cache) is not DynamicCache or not has_only_keys_and_values(cache):
        raise CompileError(
            "The model returns a cache that holds more than keys and values.\nPass use_cache=False."
        )
    return Contents(tensors_of(cache), windows_of(cache), cache.get_seq_length())


def with_caches(output: Any, config: Any) -> Any:
    def cache(contents: Any) -> Any:
        if isinstance(contents, BothContents):
            return EncoderDecoderCache(cache(contents.own), cache(contents.cross))
        if not isinstance(contents, Contents):
            return contents
        made: Any = empty_cache(config, contents.windows)
        set_layers(
            made, list(map(len, contents.layers)), [x for pair in contents.layers for x in pair]
        )
        for n in contents.windows:
            made.layers[n].cumulative_length = contents.length
        return made

    has_any = any(isinstance(x, Contents | BothContents) for x in pytree.tree_leaves(output))
    return pytree.tree_map(cache, output) if has_any else output
