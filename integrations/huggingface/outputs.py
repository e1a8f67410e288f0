"""Splits a decoder's output into what the step computes and the rest, and joins them again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from ...compiler.frontend.torch_compat import pytree

_COMPUTED, _CACHE = "<computed>", "<cache>"


def leaves_of(output: Any) -> tuple[list[Any], pytree.TreeSpec]:
    return pytree.tree_flatten(output, is_leaf=lambda x: isinstance(x, Cache))


def computed(output: Any, inputs: Mapping[str, Tensor]) -> list[Tensor]:
    return [x for x in leaves_of(output)[0] if _source_of(x, inputs) == _COMPUTED]


@dataclass(frozen=True)
class Output:
    structure: pytree.TreeSpec
    sources: Sequence[str | None]
    """Where each leaf comes from: the step, the cache, or the input of this name."""

    @staticmethod
    def like(output: Any, inputs: Mapping[str, Tensor]) -> "Output":
        leaves, structure = leaves_of(output)
        return Output(structure, [_source_of(leaf, inputs) for leaf in leaves])

    def of(self, results: Sequence[Tensor], inputs: Mapping[str, Tensor], cache: Cache) -> Any:
        given, others = iter(results), {**inputs, _CACHE: cache, None: None}
        leaves = [next(given) if x == _COMPUTED else others[x] for x in self.sources]
        return pytree.tree_unflatten(leaves, self.structure)


def _source_of(leaf: Any, inputs: Mapping[str, Tensor]) -> str | None:
    """Where an output leaf comes from: the step, the cache, or an input, by its name.

    An input that the model only hands back, such as an encoder's output, need not be copied.
    """
    if torch.is_tensor(leaf):
        return next((name for name, input in inputs.items() if input is leaf), _COMPUTED)
    if isinstance(leaf, Cache | None):
        return None if leaf is None else _CACHE
    raise TypeError(f"its output holds a {type(leaf).__name__}, which is no tensor")
