"""Copies the user's own classes and modules with a model, so that it shares no global with it.

A method that fills a table in a global would otherwise hand the tracer's tensors to the threads
that serve the model meanwhile.
"""

from abc import ABCMeta
from collections.abc import Container
from dataclasses import is_dataclass
from types import FunctionType, ModuleType
from typing import Any

import torch

from .bytecode import names_in
from .copying import Copier
from .holders import OwnCode, is_plain_class

_MADE_WITH_THE_CLASS = "__dict__", "__weakref__", "_abc_impl"


class CodeCopier(Copier):
    def __init__(self, shared: Container[int], shares_weights: bool, own: OwnCode) -> None:
        super().__init__(shared, shares_weights, own)
        self.classes: list[type] = []
        """The originals of the classes that were copied."""
        self._attributes: set[str] = set()
        self._imported: list[dict[str, Any]] = []

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if kind in (staticmethod, classmethod):
            return kind(self(value.__func__))
        if kind is property:
            return property(self(value.fget), self(value.fset), self(value.fdel), value.__doc__)
        if kind is ModuleType and self.own.has(value) and id(vars(value)) not in self._shared:
            self._imported.append(vars(value))
            self._copy_globals(vars(value), self._attributes)
            return self._module(vars(value))
        bases = filter(self.own.has, value.__mro__ if issubclass(kind, type) else ())
        if any(map(self._can_copy, bases)):
            return self._class(value)
        return super()._copy(value)

    def _function(self, function: FunctionType) -> FunctionType:
        if self.own.has(function):
            self._attributes.update(names := names_in(function.__code__).all)
            for scope in self._imported:
                self._copy_globals(scope, names)
        return super()._function(function)

    def _can_copy(self, kind: type) -> bool:
        """Whether a class can be copied.

        It cannot if other code knows it by identity, or if one of its subclasses cannot be copied.
        """
        if id(kind) in self._shared:
            return False
        if type(kind) not in (type, ABCMeta) or "__slots__" in vars(kind):
            return False
        if any("__init_subclass__" in vars(base) for base in kind.__mro__[:-1]):
            return False
        if is_dataclass(kind) and not issubclass(kind, torch.nn.Module):
            return False  # an argument or a result may be one
        is_ordinary = issubclass(kind, torch.nn.Module) or is_plain_class(kind)
        return is_ordinary and all(map(self._can_copy, type.__subclasses__(kind)))

    def _class(self, kind: Any) -> type:
        bases, names = tuple(map(self, kind.__bases__)), {"__qualname__": kind.__qualname__}
        if self.has_copied(kind):  # a base names it
            return self(kind)
        made = self._keep(kind, type(kind)(kind.__name__, bases, names))
        self.classes.append(kind)
        for name, value in list(vars(kind).items()):
            if name not in _MADE_WITH_THE_CLASS:
                setattr(made, name, self(value))
        return made
