"""Packed sequences. PyTorch's operators read the lengths in C++, which export cannot follow.

Packed data holds the items of all sequences at time 0, then those at time 1, and so on. Since the
sequences are sorted by length, that is what a mask selects from the padded tensor.
"""

from typing import Any

import torch
from torch import Tensor

from ..torch_compat import assume
from .table import aten

# The attribute of a traced `batch_sizes` that holds its first number, which is then no unknown.
_BATCH = "stepwell_batch"


def pack(input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    padded = input.transpose(0, 1) if batch_first else input
    steps, batch = padded.shape[:2]
    are_valid = (lengths > 0).all() & (lengths <= steps).all() & (lengths[1:] <= lengths[:-1]).all()
    aten._assert_async.msg(
        are_valid, "the lengths must be sorted, and lie from 1 to the padded one"
    )
    longest: Any = lengths[0].item()
    assume(longest >= 1)
    assume(longest <= steps)
    is_there = torch.arange(longest)[:, None] < lengths
    vars(batch_sizes := is_there.sum(1))[_BATCH] = batch
    return padded.narrow(0, 0, longest)[is_there], batch_sizes


def batch_of(batch_sizes: Tensor) -> Any:
    if _BATCH not in vars(batch_sizes):
        assume((batch := batch_sizes[0].item()) >= 1)
        vars(batch_sizes)[_BATCH] = batch
    return vars(batch_sizes)[_BATCH]


def known_batch(tensor: Tensor, index: Any) -> Any:
    """The batch size if `tensor[index]` is `batch_sizes[0]` and is already known, or else None.

    A recurrent layer makes its initial state from that number.
    """
    return vars(tensor).get(_BATCH) if type(index) is int and index == 0 else None


def mask_of(batch_sizes: Tensor, batch: Any) -> Tensor:
    """A mask, indexed by time and sequence, of the places that hold an item."""
    return torch.arange(batch) < batch_sizes[:, None]


def unpack(data: Tensor, is_there: Tensor, padding: float = 0) -> Tensor:
    places = (is_there.flatten().cumsum(0) - 1).view_as(is_there)
    return torch.where(
        is_there[(..., *[None] * (data.ndim - 1))], data[places], data.new_full((), padding)
    )


def pad(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding: float, total_length: int
) -> tuple[Tensor, Tensor]:
    is_there = mask_of(
        torch.constant_pad_nd(batch_sizes, [0, total_length - batch_sizes.shape[0]]),
        batch_of(batch_sizes),
    )
    padded = unpack(data, is_there, padding)
    return padded.transpose(0, 1) if batch_first else padded, is_there.sum(0)
