"""The globals and class attributes that a model's methods name. A copy shares those."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from ..calls import SYMBOLIC
from .holders import CachedFunction, is_installed, is_system, names_in
from .memoised import outside_the_trace
from .slots import PRIMITIVES, Slot, globals_of, slots_from, slots_of, variables_of
from .unknown import Unknown

_OF_A_TRACE = FakeTensor | SYMBOLIC | Unknown


class Outside:
    """It follows names through the code, and so finds more than a call would use."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._variables: dict[tuple[int, object], tuple[str, Slot]] = {}
        self._names = {"forward", "__call__"}
        self._namespaces: dict[Any, set[str]] = {}
        self._functions: set[FunctionType] = set()
        self._waiting: list[Any] = [type(model)]
        for value in (slot.value for slot in slots_of(model).values()):
            if type(value) is FunctionType:  # it is copied, but a library's globals are not
                self._visit_copied(value)
            elif type(value) not in PRIMITIVES:
                self._waiting.append(value)
        self._follow_names()
        self._data = [x for x in self._variables.values() if _is_data(x[1].value)]
        self._soiled: set[tuple[int, object]] = set()
        values = (slot.value for _, slot in self._variables.values())
        self.shared = {id(x) for x in values if not isinstance(x, torch.nn.Module | torch.Tensor)}
        """The objects that the methods may compare with what the model holds."""

    def slots(self) -> dict[str, Slot]:
        """What the variables hold now."""
        roots: list[tuple[str, Slot]] = []
        for name, slot in self._data:
            with suppress(AttributeError, LookupError, ValueError):  # it has been deleted
                roots.append((name, replace(slot, value=slot.get())))
        return slots_from(roots, enters_functions=False)

    def note_changed(self, slots: Iterable[Slot]) -> None:
        """A traced call has changed these, so those that hold numbers have to be put back."""
        self._soiled.update(_place_of(x) for x in slots if isinstance(x.value, int | float))

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Afterwards, each place in which a trace has stored something is as it was before.

        Other threads may change the rest meanwhile, so that is left alone.
        """
        before = self.slots()
        try:
            with self._caches_guarded():
                yield
        finally:
            after = self.slots()
            traced = (x for x in after.values() if isinstance(x.value, _OF_A_TRACE))
            held = {id(x.value) for x in before.values() if not isinstance(x.value, tuple)}
            for slot in traced:
                while slot.parent is not None and id(slot.parent.value) not in held:
                    slot = slot.parent
                self._soiled.add(_place_of(slot))
            _put_back(self._soiled, before, after)

    @contextmanager
    def _caches_guarded(self) -> Iterator[None]:
        with ExitStack() as undo:
            for _, slot in self._variables.values():
                if type(cached := _unwrapped(slot.value)) is CachedFunction:
                    guarded = outside_the_trace(cached, lambda cached=cached: cached.__wrapped__)
                    slot.put(guarded if cached is slot.value else type(slot.value)(guarded))
                    undo.callback(slot.put, slot.value)
            yield

    def _follow_names(self) -> None:
        while self._waiting:
            while self._waiting:
                self._visit(_unwrapped(self._waiting.pop()))
            for namespace, done in list(self._namespaces.items()):
                table = vars(namespace)
                for name in sorted((self._names & table.keys()) - done):
                    done.add(name)
                    is_class = isinstance(namespace, type)
                    slot = Slot(namespace if is_class else table, name, table[name], not is_class)
                    self._add(f"{namespace.__name__}.{name}", slot)

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind is CachedFunction:
            self._waiting.append(value.__wrapped__)
        elif kind is FunctionType:
            if value not in self._functions:
                self._functions.add(value)
                self._visit_function(value)
        elif issubclass(kind, ModuleType):
            if not is_system(vars(value).get("__name__")):
                self._namespaces.setdefault(value, set())
        else:
            for base in (value if issubclass(kind, type) else kind).__mro__:
                if not is_system(base.__module__):
                    self._namespaces.setdefault(base, set())

    def _visit_copied(self, function: FunctionType) -> None:
        if not is_system(function.__globals__.get("__name__")):
            self._names.update(names_in(function.__code__)[1])
            for name, slot in globals_of(function) if is_installed(function) else ():
                self._add(name, slot)

    def _visit_function(self, function: FunctionType) -> None:
        if is_system(function.__globals__.get("__name__")):  # it may be a decorator's wrapper
            self._waiting += filter(None, [getattr(function, "__wrapped__", None)])
            return
        self._names.update(names_in(function.__code__)[1])
        for name, slot in (*variables_of(function), *globals_of(function)):
            self._add(name, slot)

    def _add(self, name: str, slot: Slot) -> None:
        if (key := (id(slot.holder), slot.key)) not in self._variables:
            self._variables[key] = name, slot
            self._waiting.append(slot.value)


def _unwrapped(value: Any) -> Any:
    if type(value) in (staticmethod, classmethod):
        return value.__func__
    return value.fget if type(value) is property else value


def _is_data(value: Any) -> bool:
    code = FunctionType, CachedFunction, ModuleType, type
    return not issubclass(type(_unwrapped(value)), code) and not hasattr(type(value), "__get__")


def _place_of(slot: Slot) -> tuple[int, object]:
    """A sequence counts as a whole, since its items shift."""
    return id(slot.holder), None if isinstance(slot.holder, list | deque) else slot.key


def _put_back(
    places: set[tuple[int, object]], before: dict[str, Slot], after: dict[str, Slot]
) -> None:
    for slot in (x for x in after.values() if _place_of(x) in places):
        if isinstance(slot.holder, list | deque):
            slot.holder.clear()
        elif slot.is_item and not any(_place_of(x) == _place_of(slot) for x in before.values()):
            slot.holder.pop(slot.key, None)
    for slot in (x for x in before.values() if _place_of(x) in places):
        if isinstance(slot.holder, list | deque):
            slot.holder.append(slot.value)
        else:
            slot.put(slot.value)
