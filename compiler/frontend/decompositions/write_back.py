"""View inverses, which compute the new value of a base tensor from the new value of its view.

An inverse takes the old tensor, the view's new value, and the other arguments of the view.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from .expansion import Step
from .table import aten, decomposes


class Unwritable(Exception):
    """Raised for a write through a view that cannot be inverted. The message names the view."""


@decomposes("select_scatter.default")
def select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    """`select_scatter` as a `slice_scatter`, which can be done in place.

    PyTorch's own decomposition is a `where` over the whole tensor, which cannot.
    """
    start = index + input.shape[dim] if index < 0 else index
    return torch.slice_scatter(input, src.unsqueeze(dim), dim, start, start + 1)


def _reshaped(old: Tensor, new: Tensor, *_: Any) -> Tensor:
    return new.view(old.shape)


def _permuted(old: Tensor, new: Tensor, dims: Sequence[int]) -> Tensor:
    order = [axis % len(dims) for axis in dims]
    return new.permute([order.index(axis) for axis in range(len(order))])


def _joined(old: Tensor, new: Tensor, part: int, sizes: Sequence[int], dim: int = 0) -> Tensor:
    start = sum(sizes[:part])
    return torch.slice_scatter(old, new, dim, start, start + sizes[part])


_INVERSES: dict[Any, Callable[..., Tensor]] = {
    aten.alias.default: lambda old, new: new,
    aten.view.default: _reshaped,
    aten.squeeze.dims: _reshaped,
    aten.unsqueeze.default: lambda old, new, dim: new.squeeze(dim),
    aten.permute.default: _permuted,
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.diagonal.default: aten.diagonal_scatter.default,
    aten.as_strided.default: aten.as_strided_scatter.default,
    aten.split_with_sizes.default: _joined,
    aten.view.dtype: lambda old, new, dtype: new.view(old.dtype),
    aten.view_as_real.default: lambda old, new: torch.view_as_complex(new),
    aten.view_as_complex.default: lambda old, new: torch.view_as_real(new),
    aten._conj.default: lambda old, new: new.conj(),
    aten._neg_view.default: lambda old, new: -new,
}


def inverse_of(view: Step, base: Tensor) -> Callable[..., Tensor] | None:
    """The view's inverse, or None for one like `expand` or `unfold`, which may repeat elements."""
    if view.operator is aten.expand.default:
        return _reshaped if statically_known_true(sym_eq(base.shape, view.example.shape)) else None
    return _INVERSES.get(view.operator)


def require_distinct(target: Tensor, views: Sequence[Step]) -> None:
    """Raises `Unwritable` if these views may repeat an element, or cannot be written through.

    The result of writing one element from two places depends on the order of a loop.
    """
    for extent, stride in zip(target.shape, target.stride(), strict=True):
        if statically_known_true(stride == 0) and not statically_known_true(extent <= 1):
            raise Unwritable("`expand` to an element that it holds several times")
    for view in views:
        name = view.operator.overloadpacket.__name__
        if name == "unfold" and not statically_known_true(view.args[2] <= view.args[3]):
            raise Unwritable("`unfold`, whose windows overlap")
        if name not in ("unfold", "expand") and (
            view.operator not in _INVERSES
            or view.example.dtype != target.dtype
            or "_neg" in name
            or "_conj" in name
        ):
            raise Unwritable(f"`{name}`")


def through_positions(views: Sequence[tuple[Step, int | None]]) -> Callable[..., Tensor]:
    """The inverse of a chain of views. Applied to element indices, they say where to write."""

    def inverse(old: Tensor, new: Tensor) -> Tensor:
        if old.dtype != new.dtype:
            raise Unwritable("a view of another dtype")
        places = torch.arange(old.numel()).view(old.shape)
        for view, part in views:
            operator = aten.reshape if view.operator is aten.view.default else view.operator
            places = operator(places, *view.args[1:], **view.kwargs)
            places = places if part is None else places[part]
        return old.flatten().index_put([places], new).view(old.shape)

    return inverse
