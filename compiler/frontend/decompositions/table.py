"""The table that `run_decompositions` gets."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch._decomp import get_decompositions

from ....lowering.operators import LOWERINGS

Function = TypeVar("Function", bound=Callable[..., Any])
aten: Any = torch.ops.aten
LIBRARY = torch.library.Library("stepwell", "DEF")

# Their pieces would hide these from the fusions that take them.
_WHOLE = aten.scaled_dot_product_attention.default, aten.silu.default
# PyTorch's decompositions of these round differently from its own kernels.
_ROUNDED_AS_IN_EAGER = "aten.linspace", *(name for name in LOWERINGS if "upsample" in name)
# PyTorch has decompositions for these that export does not use.
_BORROWED = [
    "addmv",
    "dist",
    "native_dropout",
    "tril_indices",
    "triu_indices",
    "as_strided_copy",
    "narrow_copy",
    "permute_copy",
    "unbind_copy",
    "view_copy",
    "_native_batch_norm_legit_functional",
    "_batch_norm_with_update_functional",
]
_OWN: dict[Any, Callable[..., Any]] = {}


def decomposes(*overloads: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        _OWN.update(dict.fromkeys(overloads, function))
        return function

    return register


def decompositions(more: Mapping[Any, Callable[..., Any]] | None = None) -> Any:
    table = torch.export.default_decompositions()
    packets = (getattr(aten, name.partition(".")[2]) for name in _ROUNDED_AS_IN_EAGER)
    for whole in (*_WHOLE, *(op for packet in packets for op in packet.op_overloads())):
        table.pop(whole, None)
    borrowed: Any = get_decompositions([getattr(aten, name) for name in _BORROWED])
    table.update({op: f for op, f in borrowed.items() if not op._schema.is_mutable} | _OWN)
    table.update(dict(more or {}))
    return table
