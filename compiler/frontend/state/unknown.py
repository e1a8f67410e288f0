"""Stands for a counter or a log in some later call, to find out whether it steers the result."""

from collections.abc import Callable
from typing import Any

import torch

_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"
_OTHERS = "lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "round"
_WRITES = "append", "appendleft", "extend", "add", "update", "clear", "__setitem__"


class Unknown:
    """An opaque value that allows arithmetic, appending and printing.

    Any use of its value raises a `TypeError`. A branch on it asks `decide` which way to go.
    """

    def __init__(self, decide: Callable[[], bool]) -> None:
        self._decide = decide

    def __bool__(self) -> bool:
        return self._decide()

    def __format__(self, spec: str) -> str:
        return "?"

    __hash__: Any = None
    __array_ufunc__ = None


def _computed(unknown: Unknown, *others: object) -> Unknown:
    if any(isinstance(other, torch.Tensor) for other in others):
        raise TypeError("a tensor is computed from it")
    return unknown


for _name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_OTHERS):
    setattr(Unknown, f"__{_name}__", _computed)
for _name in _WRITES:
    setattr(Unknown, _name, lambda *_, **__: None)
