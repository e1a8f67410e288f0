"""Lets a traced slice grow to the whole tensor, as a mask's does at a model's last position.

Export would keep that one size out in three ways, none of which bears on a value.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import _prims_common
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, ShapeEnv

from ....runtime.forks import COMPILING

_LAYOUT_TESTS = "is_contiguous", "is_channels_last_contiguous_2d", "is_channels_last_contiguous_3d"


@contextmanager
def whole_slices_allowed() -> Iterator[None]:
    refine = ShapeEnv._refine_ranges
    tests: Any = {name: _no_without_guard(getattr(_prims_common, name)) for name in _LAYOUT_TESTS}

    def refine_by_itself(sizes: ShapeEnv, guard: Any) -> None:
        """From a + b <= n, export concludes a <= n - 2, since it takes b for at least 2."""
        if len(guard.free_symbols) == 1:
            refine(sizes, guard)

    # Decomposing runs the guards as Python, whose own max and min would branch on their operands.
    extremes = {
        "max": lambda *values: reduce(torch.sym_max, values),
        "min": lambda *values: reduce(torch.sym_min, values),
    }
    with (
        COMPILING,
        patch.multiple(_prims_common, **tests),
        patch.object(ShapeEnv, "_refine_ranges", refine_by_itself),
        patch.dict(SYMPY_INTERP, extremes),
    ):
        yield


def _no_without_guard(has_layout: Callable[..., bool]) -> Callable[..., bool]:
    """A caller that takes "no" for an answer about unknown sizes needs no guard to be told so."""

    def test(a: torch.Tensor, false_if_dde: bool = False) -> bool:
        if false_if_dde and None not in (shape := _hints(a.shape)) + (steps := _hints(a.stride())):
            example = SimpleNamespace(
                ndim=a.ndim, shape=shape, stride=lambda: steps, numel=lambda: math.prod(shape)
            )
            if not has_layout(example):
                return False
        return has_layout(a, false_if_dde)

    return test


def _hints(sizes: Sequence[Any]) -> list[Any]:
    """Their values in the example, and None for one that depends on data."""
    return [x.node.hint if isinstance(x, torch.SymInt) else x for x in sizes]
