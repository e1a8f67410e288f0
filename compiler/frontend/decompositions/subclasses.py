"""Runs the `__torch_function__` of a weight's class, which export would drop with the class.

The tracer's tensors cannot be of a subclass. So the model gets an empty instance of that class as a
stand-in, and each operator gets the tracer's tensor for it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from ....runtime.arrays import has_own_operators

_TRACED = "_stands_in_for"


def stand_in(traced: torch.Tensor, kind: type) -> torch.Tensor:
    if kind is torch.Tensor:
        return traced
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        made = torch.Tensor._make_subclass(kind, torch.empty(0))  # pyright: ignore[reportArgumentType]
    vars(made).update({_TRACED: traced, "as_subclass": lambda kind: stand_in(traced, kind)})
    return made


def without_stand_ins(tree: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda x: vars(x).get(_TRACED, x), tree)


class _Subclasses(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kinds = [kind for kind in types if has_own_operators(kind)]
        for kind in kinds if torch._C._is_torch_function_enabled() else ():
            with self:
                result = kind.__torch_function__(func, tuple(kinds), args, kwargs or {})
            if result is not NotImplemented:
                return result
        args, kwargs = without_stand_ins((args, kwargs or {}))
        return func(*args, **kwargs)


@contextmanager
def subclasses_followed() -> Iterator[None]:
    with patch.object(FakeTensor, "as_subclass", stand_in), _Subclasses():
        yield
