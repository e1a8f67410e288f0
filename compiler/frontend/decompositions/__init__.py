"""Decomposes an exported graph into core operators, by PyTorch's decompositions and our own."""

from . import counting, general, linalg, random, recurrent, transformer
from .custom import custom_operators
from .decomposer import decompose
from .quantised import products

__all__ = [
    "counting",
    "custom_operators",
    "decompose",
    "general",
    "linalg",
    "products",
    "random",
    "recurrent",
    "transformer",
]
