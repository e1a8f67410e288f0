"""What a pass for `compile(..., passes=[...])` is written with."""

from types import SimpleNamespace

from .lowering.rewriting import Rewrite, RewritePass
from .lowering.to_kernel.operators import LOWERINGS as _LOWERINGS

__all__ = ["Rewrite", "RewritePass", "aten"]

aten = SimpleNamespace(
    **{name.removeprefix("aten.").replace(".", "_"): x.op_type for name, x in _LOWERINGS.items()}
)
"""The class of each op, under the name that it prints with: `aten.mul`, `aten.max_dim`."""
