"""Copies a model, with the stores that its hooks and closures write to.

`copy.deepcopy` would fail on a lock, copy all weights, and leave each closure tied to the original.
"""

import copy
import functools
import random
import weakref
from collections import deque
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from ..torch_compat import as_instance, has_own_dispatch, without_subclass_functions
from .bytecode import names_in
from .holders import CONTAINERS, CachedFunction, OwnCode, empty_instance, is_holder
from .memoised import outside_the_trace
from .replacements import without_replacements
from .slots import PRIMITIVES, attributes_of, declared_slots, is_one_value, tuple_like

Model = TypeVar("Model")
# These change as they are used, and hold no part of the model.
SELF_CONTAINED = (
    *(np.ndarray, bytearray, set, Iterator),
    *(random.Random, np.random.Generator, np.random.RandomState),
)
WEAK_TABLES = weakref.WeakKeyDictionary, weakref.WeakValueDictionary
# A tracer's tensors do not stop a write through NumPy, so a small tensor is never shared.
_LARGEST_COPIED = 1 << 16


class Copier:
    """Makes one copy of a model. It must outlive the copy, whose weak references it keeps alive."""

    def __init__(self, shared: Container[int], shares_weights: bool, own: OwnCode) -> None:
        self._shared, self._shares_weights, self.own = shared, shares_weights, own
        self._copies: dict[int, tuple[object, Any]] = {}
        self._memory: dict[Any, Any] = {}
        self._modules: dict[int, ModuleType] = {}
        self._named: set[tuple[int, str]] = set()
        self._waiting: list[tuple[dict[str, Any], str]] = []

    def whole(self, value: Any) -> Any:
        """Copies `value`, and then the globals that its functions use.

        The globals come last, since a chain of functions can be deeper than Python's stack.
        """
        made = self(value)
        while self._waiting:
            scope, name = self._waiting.pop()
            if (old := scope.get(name, scope)) is not scope:
                vars(self._module(scope))[name] = self(old)
        for scope in map(vars, self._modules.values()):  # for `globals()` and `getattr`
            scope.update({x: self(v) for x, v in scope.items() if id(v) in self._copies})
        return made

    def has_copied(self, value: object) -> bool:
        return self._copies.get(id(value), (value, value))[1] is not value

    def modules(self) -> list[torch.nn.Module]:
        """All the `nn.Module`s of the copy, wherever it holds them."""
        copies = (new for old, new in self._copies.values() if new is not old)
        return [x for x in copies if issubclass(type(x), torch.nn.Module)]

    def made(self) -> set[int]:
        """The ids of the objects that belong to the copy alone."""
        return {id(new) for old, new in self._copies.values() if new is not old}

    def __call__(self, value: Any) -> Any:
        if type(value) in PRIMITIVES:
            return value
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if type(value) is CachedFunction:
            return self._keep(
                value, outside_the_trace(value, lambda: self.whole(value.__wrapped__))
            )
        return value if id(value) in self._shared else self._keep(value, self._copy(value))

    def _keep(self, value: object, made: Any) -> Any:
        """Memoises `made` as the copy of `value`, before its parts, which may refer back to it."""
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
        if kind in WEAK_TABLES:
            made = self._keep(value, kind())
            made.update({self(key): self(item) for key, item in value.copy().items()})
            return made
        if issubclass(kind, CONTAINERS):
            return self._container(value)
        if is_holder(value):
            return self._with_attributes(value, empty_instance(self(kind)))
        if kind is set:
            return set(map(self, value))
        is_constant = kind is np.memmap or (kind is np.ndarray and not value.flags.writeable)
        if issubclass(kind, SELF_CONTAINED) and not is_constant:
            with suppress(TypeError):  # a generator or an open file
                return copy.deepcopy(value)
        return value

    def _with_attributes(self, value: Any, made: Any) -> Any:
        self._keep(value, made)
        attributes = without_replacements(attributes_of(value).copy())
        attributes_of(made).update({x: self(v) for x, v in attributes.items()})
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
        if not self.own.has(function) and not cells:
            return function
        if self.own.has(function) and id(scope) not in self._shared:
            self._copy_globals(scope, names_in(function.__code__).globals)
            scope = vars(self._module(scope))
        closure = tuple(x if id(x) in self._shared else self._keep(x, CellType()) for x in cells)
        made = self._keep(function, FunctionType(function.__code__, scope, closure=closure))
        for name in functools.WRAPPER_ASSIGNMENTS:
            setattr(made, name, getattr(function, name))
        made.__defaults__ = self(function.__defaults__)
        made.__kwdefaults__ = self(function.__kwdefaults__)
        for old, new in zip(cells, closure, strict=True):
            with suppress(ValueError):  # it has no value yet
                if new is not old:
                    new.cell_contents = self(old.cell_contents)
        return self._with_attributes(function, made)

    def _module(self, scope: dict[str, Any]) -> ModuleType:
        """The module with the copy of `scope`. A global that no copied code names is shared."""
        if id(scope) not in self._modules:
            module = self._modules[id(scope)] = ModuleType("")
            vars(module).clear()
            self._keep(scope, vars(module)).update(scope)
        return self._modules[id(scope)]

    def _copy_globals(self, scope: dict[str, Any], names: Iterable[str]) -> None:
        for name in (x for x in names if (id(scope), x) not in self._named):
            self._named.add((id(scope), name))
            self._waiting.append((scope, name))

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        kind: Any = type(tensor)
        if is_lazy(tensor):
            return copy.deepcopy(tensor)
        if has_own_dispatch(kind):
            return tensor  # it has no memory of its own
        with without_subclass_functions():
            data, requires_grad = tensor.detach(), tensor.requires_grad
        if data.layout is not torch.strided or data.is_nested:
            return tensor if self._shares_weights else tensor.clone()
        if not self._shares_weights or data.untyped_storage().nbytes() <= _LARGEST_COPIED:
            data = copy.deepcopy(data, self._memory)  # views of one tensor stay that
        made = as_instance(kind, data, requires_grad and not data.is_inference())
        return self._with_attributes(tensor, made)


def copy_of(model: Model, shares_weights: bool) -> tuple[Model, list[torch.nn.Module]]:
    """A copy that shares all code with the model, and the modules in it."""
    copier = Copier((), shares_weights, OwnCode())
    return copier.whole(model), copier.modules()
