"""The operators that Stepwell compiles, each as a formula over `kernel` ops."""

from . import (
    convolution,
    creation,
    elementwise,
    gathers,
    norms,
    placements,
    products,
    reductions,
    views,
)
from .table import LOWERINGS

__all__ = [
    "LOWERINGS",
    "convolution",
    "creation",
    "elementwise",
    "gathers",
    "norms",
    "placements",
    "products",
    "reductions",
    "views",
]
