"""Inputs that the model changes in place."""

import sys
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from ...errors import InputError
from ..memory import address_of
from .arrays import as_view
from .signature import Input

# Whether two strided arrays overlap is NP-hard in general. Slices of one array take a few steps.
_MOST_OVERLAP_WORK = 100_000


def are_apart(dense: Sequence[np.ndarray], addresses: Sequence[int]) -> bool:
    """Whether no two dense, writable arrays overlap. It is quick, as a call may have hundreds."""
    spans = sorted(zip(addresses, (array.nbytes for array in dense), strict=True))
    return all(start + size <= following for (start, size), (following, _) in pairwise(spans))


def require_writable(
    written: Sequence[int], values: Sequence[Any], inputs: Sequence[Input]
) -> None:
    """Raise unless each written input is writable and shares no memory with another input.

    The graph was compiled for separate inputs, so a write must not show through another.
    """
    plain = [_without_negation(value) if _is_negated(value) else value for value in values]
    views = list(map(as_view, plain, inputs))
    for n in written:
        if fault := _fault(values[n], views[n]):
            raise InputError(f"The model writes to {inputs[n].name}, but {fault}.\nPass a copy.")
        for other, view in enumerate(views):
            if other != n and _overlap(views[n], view):
                raise InputError(
                    f"The model writes to {inputs[n].name}, which shares memory with "
                    f"{inputs[other].name}.\nPass a copy of one of them."
                )


def write_back(dense: np.ndarray, value: Any, input: Input) -> None:
    """Copy `dense`, which the code has written, back to `value`, unless it is the same memory."""
    view = as_view(value, input)
    if address_of(view) != address_of(dense):
        view[...] = dense
    if not isinstance(value, np.ndarray):  # so that autograd notices, as after any in-place op
        sys.modules["torch"].autograd.graph.increment_version(value)


def _fault(value: Any, view: np.ndarray) -> str | None:
    if isinstance(value, np.generic) or not view.flags.writeable:
        return "it is read-only"
    if _is_negated(value):
        return "it is a negated view"
    if _overlaps_itself(view):
        return "it is expanded or unfolded, so that its elements share memory"
    return None


def _overlaps_itself(view: np.ndarray) -> bool:
    """Whether two elements of `view` share memory.

    Two such elements first differ along some axis, and can be shifted so that one has index 0 on
    that axis and all before it. So one test for each axis is enough.
    """
    if view.flags.c_contiguous:
        return False
    corners = (view[(0,) * axis] for axis in range(view.ndim))
    return any(_overlap(corner[:1], corner[1:]) for corner in corners)


def _without_negation(tensor: Any) -> Any:
    return sys.modules["torch"].ops.aten._neg_view(tensor)


def _is_negated(value: Any) -> bool:
    """Whether `value` is a lazily negated PyTorch view, of which NumPy would get a copy."""
    return hasattr(value, "is_neg") and value.is_neg()


def _overlap(a: np.ndarray, b: np.ndarray) -> bool:
    try:
        return np.shares_memory(a, b, max_work=_MOST_OVERLAP_WORK)  # pyright: ignore[reportArgumentType]
    except np.exceptions.TooHardError:
        return True
