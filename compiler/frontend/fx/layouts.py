"""Keys that are equal for two calls if their results must have equal shapes, strides and dtypes."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from .calls import SYMBOLIC

_SHOWN_WHOLE = bool, float, complex, torch.dtype, torch.device, torch.layout, torch.memory_format


def formula_of(number: Any) -> Any:
    """The SymPy expression of a symbolic number, which can be compared without adding a guard."""
    return number.node.expr if isinstance(number, SYMBOLIC) else number


def hints_of(sizes: Sequence[Any]) -> list[Any]:
    """The values of the sizes in the example, with None for a data-dependent one."""
    return [x.node.hint if isinstance(x, torch.SymInt) else x for x in sizes]


def layout_of(tensor: torch.Tensor) -> Hashable:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return object()
    places = map(formula_of, (*tensor.shape, *tensor.stride(), tensor.storage_offset()))
    return tensor.dtype, tensor.is_cpu, tensor.is_conj(), tensor.is_neg(), *places


def key_of(value: Any, of_other: Callable[[Any], Hashable]) -> Hashable:
    """A hashable key for nested arguments. `1`, `1.0` and `True` differ, as do `0.0` and `-0.0`."""
    if type(value) in (int, str) or value is None:
        return value
    if isinstance(value, list | tuple):
        return tuple([key_of(item, of_other) for item in value])
    if isinstance(value, dict):
        return tuple([(name, key_of(item, of_other)) for name, item in value.items()])
    if isinstance(value, SYMBOLIC):
        return type(value), value.node.expr
    if isinstance(value, _SHOWN_WHOLE):
        return type(value), repr(value)
    return of_other(value)


def settings() -> Hashable:
    """The global settings that a result depends on: autocast and the default dtype."""
    autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    return autocast, torch.get_default_dtype()
