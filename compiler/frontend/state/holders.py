"""The kinds of object that can hold a model's state, and whose code belongs to whom."""

import dis
import enum
import functools
import queue
import sys
import threading
from collections import deque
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
    return is_system(function.__globals__.get("__name__")) or (
        "-packages" in function.__code__.co_filename
    )


def is_holder(value: object) -> bool:
    """Whether a copy of the model gets its own copy of `value`. A lock or a file is shared."""
    kind = type(value)
    if issubclass(kind, torch.nn.Module):
        return not issubclass(kind, torch.jit.ScriptModule)
    return issubclass(kind, (*CONTAINERS, *_CALLABLES)) or _is_plain_class(kind)


def empty_instance(kind: type) -> object:
    """An instance without attributes. Pickling would run the class's own code, which may refuse."""
    native: Any = next(x for x in kind.__mro__ if not isinstance(x.__new__, FunctionType))
    return native.__new__(kind)


def _is_plain_class(kind: type) -> bool:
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


@functools.lru_cache(4096)
def names_in(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals that some code uses, and all its names, which include those of attributes."""
    used = [x.argval for x in dis.get_instructions(code) if x.opname.endswith("_GLOBAL")]
    names = list(code.co_names)
    for inner in (x for x in code.co_consts if isinstance(x, CodeType)):
        used += names_in(inner)[0]
        names += names_in(inner)[1]
    return tuple(dict.fromkeys(used)), tuple(dict.fromkeys(names))
