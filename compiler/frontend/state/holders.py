"""The kinds of object that can hold a model's state, and whose code belongs to whom."""

import enum
import functools
import queue
import sys
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

CONTAINERS = dict, list, tuple, deque
CachedFunction = type(functools.cache(len))
_CALLABLES = FunctionType, MethodType, functools.partial
_SYSTEM = {*sys.stdlib_module_names, "torch", "numpy", "sympy", "stepwell"}
# The classes of these standard modules keep all that they have in plain attributes.
_PLAIN = {"abc", "argparse", "collections", "collections.abc", "contextlib", "types", "typing"}


def is_system(module_name: str | None) -> bool:
    """Whether a module is part of Python, PyTorch or the compiler, and so of no model."""
    return (module_name or "").partition(".")[0] in _SYSTEM


@dataclass(frozen=True)
class OwnCode:
    """The user's own files, and the installed `libraries` that are treated like them."""

    libraries: frozenset[str] = frozenset()

    def has(self, value: FunctionType | ModuleType | type) -> bool:
        if isinstance(value, FunctionType):
            return self.has_file(value.__code__.co_filename, value.__globals__)
        if isinstance(value, type):
            module = sys.modules.get(value.__module__)
            return module is None or self.has(module)
        scope = vars(value)
        return self.has_file(str(scope.get("__file__") or scope.get("__path__")), scope)

    def has_file(self, file: str, scope: Mapping[str, Any]) -> bool:
        if is_system(scope.get("__name__")):
            return False
        return "-packages" not in file or package_of(scope) in self.libraries


def package_of(scope: Mapping[str, Any]) -> str:
    return str(scope.get("__name__")).partition(".")[0]


def is_installed(function: FunctionType) -> bool:
    """Whether a function comes from a library, and not from the user's own files."""
    return not OwnCode().has(function)


def is_holder(value: object) -> bool:
    """Whether a copy of the model gets its own copy of `value`. A lock or a file is shared."""
    kind = type(value)
    if issubclass(kind, torch.nn.Module):
        return not issubclass(kind, torch.jit.ScriptModule)
    return issubclass(kind, (*CONTAINERS, *_CALLABLES)) or is_plain_class(kind)


def empty_instance(kind: type) -> object:
    """An instance without attributes. Pickling would run the class's own code, which may refuse."""
    native: Any = next(x for x in kind.__mro__ if not isinstance(x.__new__, FunctionType))
    return native.__new__(kind)


def is_plain_class(kind: type) -> bool:
    """Whether an instance is no more than its attributes."""
    if kind in (object, ModuleType) or issubclass(kind, type | enum.Enum | torch.Tensor):
        return False
    if hasattr(kind, "__del__"):  # the copy would close what the original still uses
        return False
    if kind in (threading.local, RemovableHandle, SimpleNamespace):
        return True
    bases = (base for base in kind.__mro__[:-1] if base is not queue.Queue)
    if all(base.__module__ in _PLAIN or not is_system(base.__module__) for base in bases):
        with suppress(TypeError):  # it is written in C, or abstract
            return object.__new__(kind) is not None
    return False
