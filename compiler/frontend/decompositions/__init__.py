"""Operators that are written in terms of others: PyTorch's decompositions, and more like them."""

from . import general, linalg, transformer
from .counting import masks_broadcast
from .custom import custom_operators
from .recurrent import layers_as_loops
from .table import decompositions

__all__ = [
    "custom_operators",
    "decompositions",
    "general",
    "layers_as_loops",
    "linalg",
    "masks_broadcast",
    "transformer",
]
