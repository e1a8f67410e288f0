"""The operators that Stepwell compiles, each as a formula over `kernel` ops."""

from importlib import import_module
from pkgutil import iter_modules

from .table import LOWERINGS

__all__ = ["LOWERINGS"]

for module in iter_modules(__path__):  # each fills its part of the table
    import_module(f".{module.name}", __name__)
