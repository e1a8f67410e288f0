"""Decomposes operators that count into `nonzero` and `.item()`, which give data-dependent sizes."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ..torch_compat import assume, fake_kernel_replaced
from .table import aten, decomposes


def _as_size(count: Tensor) -> Any:
    size = count.item()
    assume(size >= 0)
    return size


@decomposes("masked_select.default")
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    input, mask = torch.broadcast_tensors(input, mask)
    return input.flatten()[mask.flatten()]


def masks_broadcast() -> AbstractContextManager[None]:
    """Makes the fake `masked_select` broadcast its operands first.

    Export's own bounds the count by the input's size before it is broadcast.
    """
    return fake_kernel_replaced(aten.masked_select.default, masked_select)


@decomposes("repeat_interleave.Tensor")
def repeat_interleave(repeats: Tensor, output_size: Any = None) -> Tensor:
    aten._assert_async.msg((repeats >= 0).all(), "repeats can not be negative")
    if output_size is None:
        output_size = _as_size(repeats.sum())
    else:
        aten._assert_async.msg(repeats.sum() == output_size, "output_size is not the repeats' sum")
    return torch.searchsorted(repeats.cumsum(0), torch.arange(output_size), right=True).to(
        repeats.dtype
    )


@decomposes("bincount.default")
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    bins = input.long()
    length = _as_size(torch.constant_pad_nd(bins + 1, [0, 1], minlength).amax())
    if weights is None or input.numel() == 0:
        weights = torch.ones_like(bins)
    elif weights.dtype is not torch.float32:
        weights = weights.double()
    return weights.new_zeros(length).scatter_add(0, bins, weights)


@decomposes("histc.default")
def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    x, low, high = input.flatten(), input.new_full((), min), input.new_full((), max)
    if min == max and input.numel():
        low, high = x.amin(), x.amax()
    margin = (low == high).to(x.dtype)
    low, high = low - margin, high + margin
    aten._assert_async.msg((high - low).isfinite(), "the range of histc is not finite")
    places = ((x - low) * bins / (high - low)).long().clamp(0, bins - 1)
    return x.new_zeros(bins).scatter_add(0, places, ((x >= low) & (x <= high)).to(x.dtype))


def _runs(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The first of each run of equal rows, the run of each row, and the length of each run."""
    positions = torch.arange(rows.shape[0])
    differs = rows != rows[(positions - 1).clamp(min=0)]
    is_first = differs.unsqueeze(-1).flatten(1).any(1) | (positions == 0)
    firsts, runs = rows[is_first], is_first.cumsum(0) - 1
    return firsts, runs, runs.new_zeros(firsts.shape[0]).scatter_add(0, runs, torch.ones_like(runs))


@decomposes("unique_consecutive.default")
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> tuple[Tensor, ...]:
    firsts, runs, counts = _runs(input.flatten() if dim is None else input.movedim(dim, 0))
    return (
        (firsts, runs.view_as(input), counts)
        if dim is None
        else (firsts.movedim(0, dim), runs, counts)
    )


@decomposes("unique_dim.default")
def unique_dim(input: Tensor, dim: int, *_: bool) -> tuple[Tensor, ...]:
    rows = input.movedim(dim, 0)
    order = torch.arange(rows.shape[0])
    for column in reversed(rows.unsqueeze(-1).flatten(1).unbind(1)):
        order = order[column[order].argsort(stable=True)]
    firsts, runs, counts = _runs(rows[order])
    return firsts.movedim(0, dim), runs.scatter(0, order, runs), counts


@decomposes("_unique2.default")
def unique(input: Tensor, *_: bool) -> tuple[Tensor, ...]:
    values, inverse, counts = unique_dim(input.flatten(), 0)
    return values, inverse.view_as(input), counts
