"""The operators that Stepwell compiles, each as a formula over `kernel` ops."""

from . import creation, elementwise, gathers, norms, products, reductions, views
from .table import LOWERINGS

__all__ = [
    "LOWERINGS",
    "creation",
    "elementwise",
    "gathers",
    "norms",
    "products",
    "reductions",
    "views",
]
