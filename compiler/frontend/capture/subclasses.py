"""Runs the `__torch_function__` of a weight's class, which export would drop with the class.

The tracer's tensors cannot be of a subclass. So the model gets an empty instance of that class as a
stand-in, and each operator gets the tracer's tensor for it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ....runtime.call.arrays import has_own_operators
from ..torch_compat import (
    are_subclass_functions_on,
    as_instance,
    fake_subclasses_made_by,
    pytree,
    without_modes,
)

_TRACED = "_stands_in_for"


def stand_in(traced: torch.Tensor, kind: type) -> torch.Tensor:
    if kind is torch.Tensor:
        return traced
    with without_modes():
        made = as_instance(kind, torch.empty(0))
    vars(made).update({_TRACED: traced, "as_subclass": lambda kind: stand_in(traced, kind)})
    return made


def without_stand_ins(tree: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda x: vars(x).get(_TRACED, x), tree)


class _Subclasses(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kinds = [kind for kind in types if has_own_operators(kind)]
        for kind in kinds if are_subclass_functions_on() else ():
            with self:
                result = kind.__torch_function__(func, tuple(kinds), args, kwargs or {})
            if result is not NotImplemented:
                return result
        args, kwargs = without_stand_ins((args, kwargs or {}))
        return func(*args, **kwargs)


@contextmanager
def subclasses_followed() -> Iterator[None]:
    with fake_subclasses_made_by(stand_in), _Subclasses():
        yield
