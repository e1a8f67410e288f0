"""Copies a model, with the stores that its hooks and closures write to.

`copy.deepcopy` would fail on a lock, copy all weights, and leave each closure tied to the original.
"""

import copy
import functools
import random
import weakref
from collections import deque
from collections.abc import Container, Iterator
from contextlib import suppress
from types import BuiltinMethodType, CellType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from .holders import (
    CONTAINERS,
    CachedFunction,
    empty_instance,
    is_holder,
    is_installed,
    names_in,
)
from .memoised import outside_the_trace
from .slots import PRIMITIVES, attributes_of, declared_slots, is_one_value, tuple_like

# These change as they are used, and hold no part of the model.
SELF_CONTAINED = (
    *(np.ndarray, bytearray, set, Iterator),
    *(random.Random, np.random.Generator, np.random.RandomState),
)
# A tracer's tensors do not stop a write through NumPy, so a small tensor is never shared.
_LARGEST_COPIED = 1 << 16


class Copier:
    """Makes one copy. It has to outlive that, since it holds what weak references point to."""

    def __init__(self, shared: Container[int], shares_weights: bool) -> None:
        self._shared, self._shares_weights = shared, shares_weights
        self._copies: dict[int, tuple[object, Any]] = {}
        self._memory: dict[Any, Any] = {}
        self._globals: dict[int, dict[str, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if type(value) in PRIMITIVES:
            return value
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if type(value) is CachedFunction:
            return self._keep(value, outside_the_trace(value, lambda: self(value.__wrapped__)))
        return value if id(value) in self._shared else self._keep(value, self._copy(value))

    def _keep(self, value: object, made: Any) -> Any:
        """Noted before its parts are copied, since they may refer back to it."""
        return self._copies.setdefault(id(value), (value, made))[1]

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            return self._tensor(value)
        if kind is FunctionType:
            return self._function(value)
        if kind is MethodType:
            return MethodType(self(value.__func__), self(value.__self__))
        if kind is BuiltinMethodType and isinstance(value.__self__, (*CONTAINERS, set)):
            return getattr(self(value.__self__), value.__name__)
        if kind is functools.partial:
            made = functools.partial(self(value.func), *self(value.args), **self(value.keywords))
            return self._with_attributes(value, made)
        if kind is weakref.ref and (target := value()) is not None:
            return weakref.ref(self(target))
        if issubclass(kind, CONTAINERS):
            return self._container(value)
        if is_holder(value):
            return self._with_attributes(value, empty_instance(kind))
        if kind is set:
            return set(map(self, value))
        is_constant = kind is np.memmap or (kind is np.ndarray and not value.flags.writeable)
        if issubclass(kind, SELF_CONTAINED) and not is_constant:
            with suppress(TypeError):  # a generator or an open file
                return copy.deepcopy(value)
        return value

    def _with_attributes(self, value: Any, made: Any) -> Any:
        self._keep(value, made)
        attributes_of(made).update({x: self(v) for x, v in list(attributes_of(value).items())})
        for name in declared_slots(value):
            object.__setattr__(made, name, self(getattr(value, name)))
        return made

    def _container(self, value: Any) -> Any:
        if is_one_value(value):
            return copy.copy(value)
        if isinstance(value, tuple):
            items = list(map(self, value))
            is_same = all(new is old for new, old in zip(items, value, strict=True))
            return value if is_same else tuple_like(value, items)
        # A subclass may forbid changes, so its base class fills it.
        bases = type(value).__mro__
        base: Any = next(x for x in bases if x.__module__ in ("builtins", "collections"))
        made = self._keep(value, base.__new__(type(value)))
        if isinstance(value, dict):
            for key, item in list(base.items(value)):
                base.__setitem__(made, self(key), self(item))
            if hasattr(base, "default_factory"):
                made.default_factory = self(value.default_factory)  # pyright: ignore
        else:
            limit = [value.maxlen] if isinstance(value, deque) else []
            base.__init__(made, list(map(self, list(value))), *limit)
        return self._with_attributes(value, made)

    def _function(self, function: FunctionType) -> FunctionType:
        scope, cells = function.__globals__, function.__closure__ or ()
        if is_installed(function) and not cells:
            return function
        names = () if is_installed(function) else names_in(function.__code__)[0]
        if names and id(scope) not in self._globals:
            self._globals[id(scope)] = dict(scope)
        own = self._globals[id(scope)] if names else scope
        closure = tuple(self._keep(cell, CellType()) for cell in cells)
        made = self._keep(function, FunctionType(function.__code__, own, closure=closure))
        for name in functools.WRAPPER_ASSIGNMENTS:
            setattr(made, name, getattr(function, name))
        made.__defaults__ = self(function.__defaults__)
        made.__kwdefaults__ = self(function.__kwdefaults__)
        own.update({name: self(scope[name]) for name in names if name in scope})
        for old, new in zip(cells, closure, strict=True):
            with suppress(ValueError):  # it has no value yet
                new.cell_contents = self(old.cell_contents)
        return self._with_attributes(function, made)

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        kind: Any = type(tensor)
        if is_lazy(tensor):
            return copy.deepcopy(tensor)
        if kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl:
            return tensor  # it has no memory of its own
        with torch._C.DisableTorchFunctionSubclass():
            data, requires_grad = tensor.detach(), tensor.requires_grad
        if data.layout is not torch.strided or data.is_nested:
            return tensor if self._shares_weights else tensor.clone()
        if not self._shares_weights or data.untyped_storage().nbytes() <= _LARGEST_COPIED:
            data = copy.deepcopy(data, self._memory)  # views of one tensor stay that
        made = torch.Tensor._make_subclass(kind, data, requires_grad and not data.is_inference())
        return self._with_attributes(tensor, made)
