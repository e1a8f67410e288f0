"""Lists every place in which a model keeps a value, under a path such as `rnn.state[0]`."""

import functools
from collections import deque
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType, MemberDescriptorType, MethodType, NoneType
from typing import Any

import torch

from ..torch_compat import MODULE_TABLES
from .bytecode import names_in
from .holders import CONTAINERS, is_holder, is_installed

PRIMITIVES = {NoneType, bool, int, float, complex, str, bytes, torch.dtype, torch.device}
# A longer container of primitives, such as a vocabulary, is one value.
_MOST_ITEMS_LISTED = 64


@dataclass(eq=False, slots=True)
class Slot:
    """An item or an attribute of `holder`, and the value that it had when it was listed."""

    holder: Any
    key: Any
    value: Any
    is_item: bool = True
    parent: "Slot | None" = None
    """The slot that holds the holder."""

    def put(self, value: Any) -> None:
        if not self.is_item:
            assign: Any = setattr if isinstance(self.holder, type) else object.__setattr__
            assign(self.holder, self.key, value)
        elif isinstance(self.holder, tuple):
            assert self.parent is not None
            items = list(old := self.parent.get())
            items[self.key] = value
            self.parent.put(tuple_like(old, items))
        else:
            self.holder[self.key] = value

    def get(self) -> Any:
        if self.is_item and isinstance(self.holder, tuple) and self.parent is not None:
            return self.parent.get()[self.key]
        return self.holder[self.key] if self.is_item else getattr(self.holder, self.key)


def tuple_like(old: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    kind: Any = type(old)
    return tuple.__new__(kind, items) if hasattr(old, "_fields") else kind(items)


def is_one_value(value: Any) -> bool:
    """Whether this is a long container of primitives, whose items are not listed one by one."""
    if type(value) not in CONTAINERS or len(value) <= _MOST_ITEMS_LISTED:
        return False
    return PRIMITIVES.issuperset(map(type, value.values() if type(value) is dict else value))


def slots_of(model: torch.nn.Module, shared: Container[int] = ()) -> dict[str, Slot]:
    """Every slot reachable from the model, by path, except inside the objects in `shared`."""
    return slots_from(_slots_in(model), shared, {id(model)})


def slots_from(
    roots: Iterable[tuple[str, Slot]],
    shared: Container[int] = (),
    seen: Iterable[int] = (),
    enters_functions: bool = True,
) -> dict[str, Slot]:
    """Every slot reachable from `roots`. An object with several paths gets the shortest."""
    found: dict[str, Slot] = {}
    waiting, entered = deque((x.lstrip("."), slot) for x, slot in roots), set(seen)
    while waiting:
        path, slot = waiting.popleft()
        while path in found:
            path += "'"
        found[path], value = slot, slot.value
        if type(value) in PRIMITIVES or id(value) in entered or id(value) in shared:
            continue
        if type(value) is FunctionType and not enters_functions:
            continue
        if is_holder(value) and not is_one_value(value):
            if not isinstance(value, tuple):  # each place that holds one can get another
                entered.add(id(value))
            for label, inner in _slots_in(value):
                if id(inner.holder) not in shared:
                    inner.parent = slot
                    waiting.append((path + label, inner))
    return found


def _slots_in(holder: Any) -> Iterator[tuple[str, Slot]]:
    if isinstance(holder, CONTAINERS):
        # A subclass's own `items` may make its values, as a lazy registry does.
        items = dict.items(holder) if isinstance(holder, dict) else enumerate(holder)
        for key, value in list(items):
            label = repr(key) if type(key) in (*PRIMITIVES, tuple) else type(key).__name__
            yield f"[{label}]", Slot(holder, key, value)
    if isinstance(holder, FunctionType):
        yield from variables_of(holder)
        yield from () if is_installed(holder) else globals_of(holder)
    if isinstance(holder, MethodType):
        names = ["__self__", "__func__"]
    else:
        names = ["func", "args", "keywords"] if type(holder) is functools.partial else []
        yield from _attributes(holder)
    for name in (*names, *declared_slots(holder)):
        yield f".{name}", Slot(holder, name, getattr(holder, name), is_item=False)


def _attributes(holder: Any) -> Iterator[tuple[str, Slot]]:
    table = attributes_of(holder)
    for name, value in list(table.items()):
        if isinstance(holder, torch.nn.Module) and name in MODULE_TABLES:
            for key, inner in list(value.items()):
                yield f".{key}", Slot(value, key, inner)
        else:
            yield f".{name}", Slot(table, name, value)


def attributes_of(holder: object) -> dict[str, Any]:
    try:
        return object.__getattribute__(holder, "__dict__")
    except (AttributeError, TypeError):
        return vars(holder) if type(holder).__name__ == "_local" else {}


def declared_slots(holder: object) -> list[str]:
    """The attributes from `__slots__` that have a value."""
    bases = (vars(base) for base in type(holder).__mro__ if vars(base).get("__slots__"))
    names = (x for base in bases for x, v in base.items() if isinstance(v, MemberDescriptorType))
    return [name for name in names if hasattr(holder, name)]


def variables_of(function: FunctionType) -> Iterator[tuple[str, Slot]]:
    """Yields the slots that a function keeps between calls: closure cells and defaults."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            yield f".{name}", Slot(cell, "cell_contents", cell.cell_contents, is_item=False)
    for name in ("__defaults__", "__kwdefaults__"):
        if defaults := getattr(function, name):
            yield f".{name}", Slot(function, name, defaults, is_item=False)


def globals_of(function: FunctionType) -> Iterator[tuple[str, Slot]]:
    for name in names_in(function.__code__).globals:
        if name in function.__globals__:
            yield f".{name}", Slot(function.__globals__, name, function.__globals__[name])
