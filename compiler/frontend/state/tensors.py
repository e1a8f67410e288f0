"""Compares real tensors and the tracer's, in ways that add no guard and no node to the graph."""

from collections.abc import Hashable

import torch
from torch.nn.parameter import is_lazy

from ..capture.subclasses import without_stand_ins
from ..fx import storage
from ..torch_compat import without_torch_functions


def place_of(tensor: torch.Tensor) -> tuple[Hashable, ...]:
    return storage.place_of(without_stand_ins(tensor))


def fits(old: object, new: object) -> bool:
    """Whether both are tensors, and the new one can be copied into the old one."""
    if not isinstance(old, torch.Tensor) or not isinstance(new, torch.Tensor) or is_lazy(old):
        return False
    a, b = without_stand_ins((old, new))
    with without_torch_functions():
        return (str(a.shape), a.dtype) == (str(b.shape), b.dtype)
