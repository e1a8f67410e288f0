"""Dynamic NTK scaling of rotary embeddings, in operators on tensors.

transformers decides it in Python, from the largest position, which export cannot follow.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


def make_scaling_traceable(modules: Iterable[Any]) -> None:
    for module in (x for x in modules if hasattr(x, "max_seq_len_cached")):
        kinds = getattr(module, "rope_type", None)
        by_layer = kinds if isinstance(kinds, Mapping) else {None: kinds}
        if not (dynamic := [layer for layer, kind in by_layer.items() if kind == "dynamic"]):
            continue
        for layer in dynamic:
            longest = getattr(module, _name(layer, "max_seq_len_cached"), module.max_seq_len_cached)
            module.register_buffer(_name(layer, "longest"), torch.tensor(int(longest)), False)
        fixed = by_layer | dict.fromkeys(dynamic, "default")  # pyright: ignore
        module.rope_type = fixed.get(None, fixed)
        module.register_forward_pre_hook(_scale, with_kwargs=True)


def _scale(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A forward pre-hook that sets `inv_freq` for the longest sequence since the last short one."""
    given = dict(zip(("x", "position_ids", "layer_type"), args, strict=False)) | kwargs
    layer, trained = given.get("layer_type"), module.original_max_seq_len
    if (longest := getattr(module, _name(layer, "longest"), None)) is None:
        return
    length = given["position_ids"].max() + 1
    longest = torch.where(length < trained, trained, torch.maximum(longest, length))
    scaled, _ = ROPE_INIT_FUNCTIONS["dynamic"](module.config, seq_len=longest, layer_type=layer)
    original = getattr(module, _name(layer, "original_inv_freq"))
    setattr(module, _name(layer, "longest"), longest)
    frequencies = torch.where(longest > trained, scaled.to(original.dtype), original)
    setattr(module, _name(layer, "inv_freq"), frequencies)


def _name(layer: str | None, name: str) -> str:
    return name if layer is None else f"{layer}_{name}"
