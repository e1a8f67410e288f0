"""Lets a traced slice grow to the whole tensor, as a mask's does at a model's last position.

Export would keep that one size out in two ways, neither of which bears on a value.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from ....runtime.forks import COMPILING
from ..fx.layouts import hints_of
from ..torch_compat import layout_tests_replaced, ranges_refined_one_by_one


@contextmanager
def whole_slices_allowed() -> Iterator[None]:
    with COMPILING, layout_tests_replaced(_no_without_guard), ranges_refined_one_by_one():
        yield


def _no_without_guard(
    has_layout: Callable[..., bool], a: torch.Tensor, false_if_dde: bool = False
) -> bool:
    """Runs a contiguity test, but returns False without a guard if the example fails it.

    This applies only with `false_if_dde`: a caller that accepts False for unknown sizes needs no
    guard.
    """
    if false_if_dde and None not in (shape := hints_of(a.shape)) + (steps := hints_of(a.stride())):
        example = SimpleNamespace(
            ndim=a.ndim, shape=shape, stride=lambda: steps, numel=lambda: math.prod(shape)
        )
        if not has_layout(example):
            return False
    return has_layout(a, false_if_dde)
