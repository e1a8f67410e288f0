"""The kinds of object that can hold a model's state, and whose code belongs to whom."""

import enum
import functools
import queue
import sys
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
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


def is_installed(function: FunctionType) -> bool:
    """Whether a function comes from a library, and not from the user's own files."""
    return is_library(function.__code__, function.__globals__)


def is_library(code: CodeType, scope: Mapping[str, Any]) -> bool:
    return is_system(scope.get("__name__")) or "-packages" in code.co_filename


def is_own(value: ModuleType | type) -> bool:
    """Whether a module or a class comes from the user's own files."""
    if isinstance(value, type):
        module = sys.modules.get(value.__module__)
        return module is None or is_own(module)
    place = vars(value).get("__file__") or vars(value).get("__path__")
    return not is_system(vars(value).get("__name__")) and "-packages" not in str(place)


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
