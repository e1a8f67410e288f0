"""Compares real tensors and the tracer's, in ways that add no guard and no node to the graph."""

from collections.abc import Hashable

import torch
from torch.nn.parameter import is_lazy

from ..decompositions.subclasses import without_stand_ins


def place_of(tensor: torch.Tensor) -> tuple[Hashable, ...]:
    """Its memory, and where it lies in that."""
    tensor = without_stand_ins(tensor)
    with torch._C.DisableTorchFunction():
        if is_lazy(tensor) or tensor.layout is not torch.strided or tensor.is_nested:
            return (id(tensor),)
        layout = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
        return tensor.untyped_storage()._cdata, str(layout)


def fits(old: object, new: object) -> bool:
    """Whether both are tensors, and the new one can be copied into the old one."""
    if not isinstance(old, torch.Tensor) or not isinstance(new, torch.Tensor) or is_lazy(old):
        return False
    a, b = without_stand_ins((old, new))
    with torch._C.DisableTorchFunction():
        return (str(a.shape), a.dtype) == (str(b.shape), b.dtype)


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two real tensors may have an element in common."""
    if place_of(a)[0] != place_of(b)[0]:
        return False
    first, second = sorted(map(_bytes_of, (a, b)))
    return a is b or second[0] < first[1]


def _bytes_of(tensor: torch.Tensor) -> tuple[int, int]:
    with torch._C.DisableTorchFunction():
        start = int(tensor.storage_offset())
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        end = start + 1 + sum((extent - 1) * stride for extent, stride in steps)
        return start * tensor.itemsize, end * tensor.itemsize
