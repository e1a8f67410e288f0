"""Splits the arguments of a call into their tensors and their form, which is all the rest."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ...compiler.frontend.capture.records import as_instances, as_records, form_of
from ...compiler.frontend.torch_compat import pytree

_PLAIN = {type(None), bool, int, str}


def is_array(value: object) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray | np.generic)


def form_of_call(arguments: Any, tensors: list[Any]) -> Hashable:
    """A key that is equal for calls that one compiled function can serve, if their sizes allow.

    The call's tensors are appended to `tensors`.
    """
    autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    return _take_apart(arguments, tensors), autocast


def _take_apart(value: Any, tensors: list[Any]) -> Hashable:
    """The form of `value`. Appends its tensors to `tensors`, in the compiler's input order."""
    if (kind := type(value)) in _PLAIN:
        return kind, value
    if is_array(value):
        tensors.append(value)
        return kind, value.dtype, value.ndim
    if isinstance(value, tuple | list):
        return kind, *[_take_apart(item, tensors) for item in value]
    if isinstance(value, Mapping):
        return kind, *[(key, _take_apart(item, tensors)) for key, item in value.items()]
    if (record := form_of(value)) is not None:
        return record, _take_apart(record.values_of(value), tensors)
    if kind in pytree.SUPPORTED_NODES:
        items, context = pytree.SUPPORTED_NODES[kind].flatten_fn(value)
        return kind, repr(context), _take_apart(items, tensors)
    return kind, repr(value)  # which tells 0.0 from -0.0, and takes one NaN for another


def tensors_in(value: Any) -> list[Any]:
    _take_apart(value, tensors := list[Any]())
    return tensors


def with_tensors(value: Any, tensors: Sequence[Any]) -> Any:
    """A copy of the containers in `value`, with its tensors replaced by `tensors` in order."""
    given = iter(tensors)
    return as_instances(
        pytree.tree_map(lambda x: next(given) if is_array(x) else x, as_records(value))
    )


def names_of_tensors(value: Any, name: str = "") -> list[str]:
    """The name of each tensor in `value`: the last key or field on the path to it."""
    if is_array(value):
        return [name]
    if (record := form_of(value)) is not None:
        value = dict(zip(record.names, record.values_of(value), strict=True))
    if isinstance(value, Mapping):
        return [x for key, item in value.items() for x in names_of_tensors(item, str(key))]
    if isinstance(value, tuple | list):
        return [x for item in value for x in names_of_tensors(item, name)]
    return [name] * len(tensors_in(value))
