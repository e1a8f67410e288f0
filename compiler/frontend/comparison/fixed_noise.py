"""Makes eager PyTorch draw the random numbers that a graph draws if its key is 0.

Those depend only on an operator's arguments. So the two can be compared, in whichever order their
operators run, and the user's generator is left as it was.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..decompositions.table import decompositions
from ..fx.calls import written_arguments
from ..torch_compat import HigherOrderOperator, TorchDispatchMode, is_composite, new_values, pytree


class FixedNoise(TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, HigherOrderOperator):
            return func(
                *pytree.tree_map(lambda x: self._inside(x) if callable(x) else x, args), **kwargs
            )
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        if written := written_arguments(func, args, kwargs):
            values, result = self._inside(new_values)(func, (args, kwargs), written)
            for target, value in zip(written, values, strict=True):
                target.resize_(value.shape).copy_(value)
            return result
        for decomposition in (decompositions().get(func), is_composite(func) and func.decompose):
            if (
                decomposition
                and (result := self._inside(decomposition)(*args, **kwargs)) is not NotImplemented
            ):
                return result
        return func(*args, **kwargs)

    def _inside(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return run
