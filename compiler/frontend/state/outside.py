"""The globals and class attributes that the methods of a model's copy name."""

import sys
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from .bytecode import ANY_NAME, names_in
from .copying import Copier
from .holders import CachedFunction, is_installed, is_system, package_of
from .slots import PRIMITIVES, Slot, globals_of, slots_from, slots_of, variables_of

_WEIGHTS = torch.nn.Module, torch.Tensor


@dataclass(frozen=True)
class Variable:
    path: str
    slot: Slot
    is_own: bool

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]


class Outside:
    """The globals and class attributes that a model's code can reach.

    It follows names through the code, and so finds more than a call would use. `reached` are
    functions and classes that a call reaches, though no name leads there.
    """

    def __init__(self, model: torch.nn.Module, copier: Copier, reached: list[Any]) -> None:
        self._copied, self._own = (copied := copier.made()), copier.own
        self._variables: dict[tuple[int, object], Variable] = {}
        self._names, self.assigned = {"forward", "__call__"}, set[str]()
        # With classes as its keys, it would count as a registry of them.
        self._namespaces: dict[int, tuple[Any, set[str]]] = {}
        self._visited: set[FunctionType] = set()
        self.functions: set[FunctionType] = set()
        self._reached = list(reached)
        self._waiting: list[Any] = [type(model), *reached]
        for value in (slot.value for slot in slots_of(model).values()):
            if type(value) is FunctionType:
                self._visit_held(value)
            elif type(value) not in PRIMITIVES:
                self._waiting.append(value)
        self._follow_names()
        self.borrowed = [x for x in self._variables.values() if id(x.slot.holder) not in copied]
        """The variables that the copy shares with the original."""
        slots = [x.slot for x in self._variables.values()]
        self.shared = {id(x.value) for x in slots if not isinstance(x.value, _WEIGHTS)}
        """The ids of the objects that are no part of the model, though the model may hold them."""
        self.shared |= {id(x.slot.holder) for x in self.borrowed}

    def slots(self) -> dict[str, Slot]:
        """What the variables hold now."""
        return contents_of(self._variables.values())

    def own_code_borrowed(self) -> Iterator[CodeType]:
        """The code objects of the user's functions that still have the original's globals."""
        own = filter(self._own.has, self.functions)
        return (x.__code__ for x in own if id(x.__globals__) not in self._copied)

    def known_to_the_original(self) -> Iterator[object]:
        """Yields the objects that uncopied code may compare, change or assign to.

        A copy of any of these would split one thing in two.
        """
        yield from self._reached
        for variable in self.borrowed:
            if not isinstance(variable.slot.value, _WEIGHTS):
                yield variable.slot.value
            if {ANY_NAME, variable.name} & self.assigned:
                yield variable.slot.holder
        for slot in contents_of(self.borrowed).values():
            yield from (x if isinstance(x, type) else type(x) for x in (slot.key, slot.value))

    def _follow_names(self) -> None:
        while self._waiting:
            while self._waiting:
                self._visit(unwrapped(self._waiting.pop()))
            for namespace, done in list(self._namespaces.values()):
                self._add_from(namespace, done)

    def _add_from(self, namespace: type | ModuleType, done: set[str]) -> None:
        table, is_class = vars(namespace), isinstance(namespace, type)
        is_own = self._own.has(namespace)
        # A call may make a variable that is not there yet.
        names = (self._names & table.keys()) | (self.assigned if is_own else set())
        for name in sorted(names - done):
            done.add(name)
            slot = Slot(namespace if is_class else table, name, table.get(name), not is_class)
            self._add(f"{namespace.__name__}.{name}", slot, is_own)

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind is CachedFunction:
            self._waiting.append(value.__wrapped__)
        elif kind is FunctionType:
            if value not in self._visited:
                self._visited.add(value)
                self._visit_function(value)
        elif issubclass(kind, ModuleType):
            if not is_system(vars(value).get("__name__")):
                self._namespaces.setdefault(id(value), (value, set()))
        else:
            for base in (value if issubclass(kind, type) else kind).__mro__:
                if not is_system(base.__module__):
                    self._namespaces.setdefault(id(base), (base, set()))

    def _visit_held(self, function: FunctionType) -> None:
        """Adds the outside variables of a function that the model holds.

        Those that were copied with it count as the model's own, except for a library's globals.
        """
        if not is_system((scope := function.__globals__).get("__name__")):
            for name, slot in self._variables_of(function):
                is_of_library = slot.holder is scope and is_installed(function)
                if is_of_library or id(slot.holder) not in self._copied:
                    self._add(name, slot, self._own.has(function))

    def _visit_function(self, function: FunctionType) -> None:
        if is_system(function.__globals__.get("__name__")):  # it may be a decorator's wrapper
            self._waiting += filter(None, [getattr(function, "__wrapped__", None)])
            inner = (slot.value for _, slot in variables_of(function))
            self._waiting += [x for x in inner if type(x) is FunctionType]
            return
        for name, slot in self._variables_of(function):
            self._add(name, slot, self._own.has(function))

    def _variables_of(self, function: FunctionType) -> list[tuple[str, Slot]]:
        names, scope = names_in(function.__code__), function.__globals__
        self._names.update(names.all)
        variables = [*variables_of(function), *globals_of(function)]
        self.functions.add(function)
        if self._own.has(function):
            self.assigned.update(names.assigned)
            self._follow_imports(names.imported, package_of(scope))
            new = (x for x in names.globals if x not in scope and x not in function.__builtins__)
            variables += [(f".{name}", Slot(scope, name, None)) for name in new]
        return variables

    def _follow_imports(self, names: Set[str], package: str) -> None:
        """Marks the user's modules that a function imports as reached: it gets their originals.

        A computed import may give any module of the `package`.
        """
        for name, module in list(sys.modules.items()) if names else ():
            is_named = name.rpartition(".")[2] in names
            is_candidate = ANY_NAME in names and name.partition(".")[0] == package
            if (is_named or is_candidate) and type(module) is ModuleType and self._own.has(module):
                classes = [x for x in list(vars(module).values()) if issubclass(type(x), type)]
                self._reached += module, vars(module), *classes
                self._waiting += [module] * is_named

    def _add(self, path: str, slot: Slot, is_own: bool) -> None:
        if (key := (id(slot.holder), slot.key)) not in self._variables:
            self._variables[key] = Variable(path, slot, is_own)
            self._waiting.append(slot.value)


def contents_of(variables: Iterable[Variable]) -> dict[str, Slot]:
    roots: list[tuple[str, Slot]] = []
    for path, slot in ((x.path, x.slot) for x in variables if is_data(x.slot.value)):
        with suppress(AttributeError, LookupError, ValueError):  # it has no value now
            value = vars(slot.holder)[slot.key] if isinstance(slot.holder, type) else slot.get()
            roots.append((path, replace(slot, value=value)))
    return slots_from(roots, enters_functions=False)


def unwrapped(value: Any) -> Any:
    if type(value) in (staticmethod, classmethod):
        return value.__func__
    return value.fget if type(value) is property else value


def is_data(value: Any) -> bool:
    code = FunctionType, CachedFunction, ModuleType, type
    return not issubclass(type(unwrapped(value)), code) and not hasattr(type(value), "__get__")
