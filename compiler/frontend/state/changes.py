"""Detects what a call changes in a model, by comparing summaries of its slots."""

import hashlib
import pickle
import random
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from ..fx.calls import SYMBOLIC
from .copying import SELF_CONTAINED
from .holders import is_holder
from .slots import PRIMITIVES, Slot, is_one_value


def summarise(
    slots: Mapping[str, Slot], of_tensor: Callable[[torch.Tensor], Hashable]
) -> dict[str, Hashable]:
    """For each path, a hashable summary that stays equal as long as the value does."""
    return {
        path: of_tensor(slot.value) if _is_tensor(slot.value) else _summary(slot.value)
        for path, slot in slots.items()
    }


def changed_paths(before: Mapping[str, Hashable], after: Mapping[str, Hashable]) -> list[str]:
    return [x for x in {**before, **after} if x not in before or before[x] != after.get(x, ...)]


def outermost(paths: Iterable[str]) -> list[str]:
    """The paths that do not lie inside another of the paths."""
    kept: list[str] = []
    for path in sorted(paths, key=len):
        if not any(path.startswith((f"{x}.", f"{x}[")) for x in kept):
            kept.append(path)
    return kept


def random_state() -> Hashable:
    """The state of Python's and NumPy's random generators. Export compiles in what they draw."""
    return _summary(np.random.mtrand._rand), random.getstate()  # pyright: ignore


def _is_tensor(value: object) -> bool:
    return issubclass(type(value), torch.Tensor)


def _summary(value: Any) -> Hashable:
    kind = type(value)
    if kind in PRIMITIVES or issubclass(kind, np.generic):
        return kind, value if kind in (str, bytes) else repr(value)
    if issubclass(kind, SYMBOLIC):
        return kind, value.node.expr
    if issubclass(kind, SELF_CONTAINED) or is_one_value(value):
        if kind is not np.memmap:
            with suppress(Exception):  # a generator, or a set of modules
                return kind, hashlib.sha256(pickle.dumps(value)).digest()
    if kind is weakref.ref or is_holder(value):  # what it holds has slots of its own
        return kind.__qualname__, getattr(value, "__code__", None) if callable(value) else None
    return kind, id(value)
