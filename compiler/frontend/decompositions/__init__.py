"""Operators that are written in terms of others: PyTorch's decompositions, and more like them."""

from . import general, linalg
from .counting import masks_broadcast
from .recurrent import layers_as_loops
from .table import decompositions

__all__ = ["decompositions", "general", "layers_as_loops", "linalg", "masks_broadcast"]
