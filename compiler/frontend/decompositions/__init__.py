"""Operators that are written in terms of others: PyTorch's decompositions, and more like them."""

from . import general, linalg, transformer
from .counting import masks_broadcast
from .custom import custom_operators
from .faithful import autocast_restored, traced_as_in_eager
from .recurrent import layers_as_loops
from .table import decompositions
from .write_back import (
    checked_inverses,
    copies_kept,
    identities_as_aliases,
    refuse_writes_through_expand,
)

__all__ = [
    "autocast_restored",
    "checked_inverses",
    "copies_kept",
    "custom_operators",
    "decompositions",
    "general",
    "identities_as_aliases",
    "layers_as_loops",
    "linalg",
    "masks_broadcast",
    "refuse_writes_through_expand",
    "traced_as_in_eager",
    "transformer",
]
