"""Finds the code that may write to a global or a class attribute, which a copy must not share.

Copying code and watching its trace takes time, so a model without such code is spared that.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from .bytecode import names_in
from .copying import SELF_CONTAINED, WEAK_TABLES
from .holders import OwnCode, is_holder, package_of
from .outside import Outside, Variable, contents_of, is_data


def code_that_writes(outside: Outside) -> OwnCode | None:
    libraries = frozenset(_libraries_that_keep_tensors(outside))
    values = (x.slot.value for x in outside.borrowed if x.is_own)
    if libraries or outside.assigned or any(is_data(x) and _is_mutable(x) for x in values):
        return OwnCode(libraries)
    return None


def _is_mutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_mutable, value))
    return is_holder(value) or isinstance(value, (*SELF_CONTAINED, *WEAK_TABLES))


def _libraries_that_keep_tensors(outside: Outside) -> Iterator[str]:
    """Yields the libraries that seem to cache tensors in a global or a class attribute.

    Every library has registries and settings, so only what looks like a cache counts.
    """
    variables = [x for x in outside.borrowed if not x.is_own]
    single = {x.name for x in variables if isinstance(x.slot.value, torch.Tensor | None)}
    tables = {x.name for x in variables if _is_table_of_tensors(x)}
    for function in outside.functions:
        names = names_in(function.__code__)
        if single & names.rebound or (names.fills and tables & names.all):
            yield package_of(function.__globals__)


def _is_table_of_tensors(variable: Variable) -> bool:
    if not isinstance(table := variable.slot.value, dict | list | deque):
        return False
    items = contents_of([variable]).values()
    return not table or any(isinstance(x.value, torch.Tensor) for x in items)
