"""Notices a change to anything that a module's compiled `forward` was made from.

That is its tensors, its submodules and hooks, and each attribute whose name occurs in the code that
`forward` can reach. The library's own Python keeps other attributes, which change in every call.
"""

import inspect
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, count
from operator import is_
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch

from ...compiler.frontend.capture.fingerprint import digests_of
from ...compiler.frontend.decompositions.quantised.prepacked import bias_in
from ...compiler.frontend.dynamo.freezing import FrozenWeights
from ...compiler.frontend.state.bytecode import with_inner
from ...compiler.frontend.state.holders import CONTAINERS, is_plain_class, is_system
from ...compiler.frontend.state.slots import (
    PRIMITIVES,
    Slot,
    attributes_of,
    declared_slots,
    variables_of,
)
from ...compiler.frontend.torch_compat import HOOK_TABLES, MODULE_TABLES

_ALWAYS_READ = {"forward", "__call__", "training", *MODULE_TABLES, *HOOK_TABLES}


class Sources:
    def __init__(
        self, module: torch.nn.Module, state: Sequence[torch.Tensor], threads: int | None
    ) -> None:
        """Snapshot what `module` reads. The values of `state`, which calls write, are ignored."""
        self._module, self._names, self._threads = module, _names_read(module), threads
        self._tables, self._read = _walk(module, self._names)
        self._items, written = _items_of(self._tables), set(map(id, state))
        self._state = {n for n, x in enumerate(self._read) if id(x) in written}
        self._watched = self._watch(self._read)

    def have_changed(self) -> bool:
        weights, frozen = self._watched
        if frozen.are_stale(weights):
            return True
        if not _are_identical(_items_of(self._tables), self._items):
            tables, read = _walk(self._module, self._names)
            if len(read) != len(self._read) or not all(
                map(self._is_same, count(), self._read, read)
            ):
                return True
            if not _are_identical(self._weights_in(read), weights):
                self._watched = self._watch(read)
            self._tables, self._read, self._items = tables, read, _items_of(tables)
        return False

    def _weights_in(self, read: Sequence[Any]) -> list[torch.Tensor]:
        tensors = (x for n, x in enumerate(read) if torch.is_tensor(x) and n not in self._state)
        return list({id(x): x for x in tensors}.values())

    def _watch(self, read: Sequence[Any]) -> tuple[list[torch.Tensor], FrozenWeights]:
        weights = self._weights_in(read)
        return weights, FrozenWeights(dict(enumerate(weights)), self._threads)

    def _is_same(self, n: int, old: Any, new: Any) -> bool:
        if n in self._state:
            return torch.is_tensor(new) and (new.shape, new.dtype) == (old.shape, old.dtype)
        if old is not new and torch.is_tensor(old):  # a hook may compute a weight for each call
            return type(new) is type(old) and digests_of([new]) == digests_of([old])
        if isinstance(old, tuple):  # its items follow, and some may be state
            return type(new) is type(old) and len(new) == len(old)
        return old is new or (type(old) is type(new) in PRIMITIVES and repr(old) == repr(new))


def _are_identical(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(map(is_, these, those))


def _items_of(tables: Iterable[Iterable[Any]]) -> list[Any]:
    return list(chain.from_iterable(tables))


@dataclass(frozen=True)
class _Values:
    """A live view of the values of slots that lie in no container, such as closure variables."""

    slots: Sequence[Slot]

    def __iter__(self) -> Iterator[Any]:
        return map(Slot.get, self.slots)


def _walk(root: torch.nn.Module, names: Container[str]) -> tuple[list[Iterable[Any]], list[Any]]:
    """Live views of all containers reachable from `root`, and the keys and values to watch."""
    tables, read, seen = list[Iterable[Any]](), list[Any]([root]), set[int]()
    for value in read:  # which grows
        if type(value) in PRIMITIVES or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            tables.append(dict.values(value))
            read += chain.from_iterable(dict.items(value))
        elif isinstance(value, (*CONTAINERS, set)):
            tables.append(value)
            read += value
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            with suppress(TypeError, ValueError):  # PyTorch lacks its dtype, or cannot step back
                read.append(torch.from_numpy(value))
        elif (bias := bias_in(value)) is not None:
            read.append(bias)
        elif type(value) is FunctionType and not is_system(value.__module__):
            tables.append(variables := _Values([slot for _, slot in variables_of(value)]))
            read += variables
        elif (is_module := isinstance(value, torch.nn.Module)) or is_plain_class(type(value)):
            tables.append((attributes := attributes_of(value)).values())
            for name, item in list(attributes.items()):
                if not is_module or name in names or isinstance(item, torch.Tensor):
                    read += name, item
            if slots := [Slot(value, x, None, is_item=False) for x in declared_slots(value)]:
                tables.append(_Values(slots))
                read += tables[-1]
    return tables, read


def _names_read(root: torch.nn.Module) -> set[str]:
    """The names and the strings in `forward`, and in the functions and methods that it names."""
    classes = {base for module in root.modules() for base in type(module).__mro__}
    tables: list[Any] = [
        vars(x) for x in classes if not is_system(x.__module__) or ".nn." in x.__module__
    ]
    tables += map(vars, root.modules())
    members: dict[str, list[FunctionType]] = {}
    for name, value in (item for table in tables for item in table.items()):
        members.setdefault(name, []).extend(_functions_in(value))
    names, seen = set(_ALWAYS_READ), set[FunctionType]()
    waiting = [function for name in names for function in members.get(name, ())]
    while waiting:
        if (function := waiting.pop()) in seen:
            continue
        seen.add(function)
        codes = list(with_inner(function.__code__))
        own = {x for code in codes for x in (*code.co_names, *code.co_consts) if type(x) is str}
        waiting += (member for name in own - names for member in members.get(name, ()))
        names |= own
        waiting += (x for _, slot in variables_of(function) for x in _functions_in(slot.value))
        if not is_system(function.__module__):
            waiting += (x for name in own for x in _functions_in(function.__globals__.get(name)))
    return names


def _functions_in(value: object) -> Iterator[FunctionType]:
    kind = type(value)
    if kind is FunctionType:
        yield value  # pyright: ignore[reportReturnType]
    elif issubclass(kind, property | cached_property | partial):
        yield from _functions_in(getattr(value, "fget", None) or getattr(value, "func", None))
    elif issubclass(kind, MethodType | staticmethod | classmethod):
        yield from _functions_in(inspect.unwrap(value.__func__))  # pyright: ignore
    elif issubclass(kind, dict):  # such as a table of hooks
        yield from (x for x in dict.values(value) if type(x) is FunctionType)  # pyright: ignore
