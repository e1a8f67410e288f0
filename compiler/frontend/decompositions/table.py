"""The table of decompositions. An operator that the installed PyTorch lacks is left out."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, TypeVar

import torch

from ....lowering.to_kernel.operators import LOWERINGS
from ..torch_compat import core_decompositions, schema_of

Function = TypeVar("Function", bound=Callable[..., Any])
aten: Any = torch.ops.aten
LIBRARY = torch.library.Library("stepwell", "DEF")


def overloads(names: Iterable[str]) -> list[Any]:
    """The ATen overloads with these names: `add.Tensor` gives one, and `add` gives all."""
    found: list[Any] = []
    for name, _, chosen in (x.partition(".") for x in names):
        if (packet := getattr(aten, name, None)) is not None:
            found += (getattr(packet, x) for x in packet.overloads() if chosen in ("", x))
    return found


_PADS = "reflection", "replication"
WHOLE = {
    # Their pieces would hide these from the fusions and the folding that take them.
    *overloads(
        ["scaled_dot_product_attention.default", "silu.default", "linalg_vector_norm.default"]
    ),
    # PyTorch's decompositions of these gather by a tensor of indices.
    *overloads(["roll.default", *(f"{x}_pad{n}d.default" for x in _PADS for n in (1, 2, 3))]),
    # PyTorch's decompositions of these round differently from its own kernels.
    *overloads(["linspace", *(x.removeprefix("aten.") for x in LOWERINGS if "upsample" in x)]),
}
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


def decomposes(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        _OWN.update(dict.fromkeys(overloads(names), function))
        return function

    return register


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """The decomposition of each operator. A mutating one has none: its functional form is used."""
    theirs = core_decompositions(overloads(_BORROWED)).items()
    return {op: f for op, f in theirs if op not in WHOLE and not schema_of(op).is_mutable} | _OWN
