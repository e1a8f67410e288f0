"""From an exported graph to core operators: PyTorch's decompositions, and more like them."""

from . import counting, general, linalg, random, recurrent, transformer
from .custom import custom_operators
from .decomposer import decompose

__all__ = [
    "counting",
    "custom_operators",
    "decompose",
    "general",
    "linalg",
    "random",
    "recurrent",
    "transformer",
]
