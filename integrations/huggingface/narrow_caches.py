"""Chooses which tensors of a key-value cache are stored as bfloat16, for a lower precision.

bfloat16 has the range of float32 and needs no scales, so an outlier in one channel costs the others
nothing, and transformers can append to such a cache as it is. But a score may be far smaller than
the products that it sums, as in the last layers of Pythia. Then the rounding of the keys shows in
the result of attention, and they stay in float32.
"""

import math
from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ...compiler.precision.attention import ROUNDING_LIMIT


def narrow_dtypes(
    model: nn.Module,
    caches: Sequence[Tensor],
    run: Callable[[Sequence[Tensor]], object],
    kept: Container[nn.Module],
) -> list[torch.dtype]:
    """A dtype for each of `caches`, which hold the keys and the values of one layer after another.

    `run` has the model take a prompt into empty caches. A layer keeps its dtypes if the result of
    its attention goes to one of the `kept` modules.
    """
    wide = [x.dtype for x in caches]
    dtypes = [torch.bfloat16 if x == torch.float32 else x for x in wide]
    if dtypes == wide:
        return wide
    in_float = set[int]()

    def attended(dtypes: Sequence[torch.dtype], instead: Sequence[Tensor] = ()) -> list[Tensor]:
        """What each layer's attention gives. The model goes on with `instead`, so no error spreads.

        That is taken to be the input of the first module that runs after the cache is written.
        """
        trial = [torch.full_like(x, math.nan, dtype=y) for x, y in zip(caches, dtypes, strict=True)]
        found: list[Tensor] = []

        def hook(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
            keys = trial[2 * len(found) :][:1]
            if not (keys and args and torch.is_tensor(args[0])) or keys[0][0, 0, 0].isnan().all():
                return None
            if module in kept:
                in_float.update([2 * len(found), 2 * len(found) + 1])
            found.append(args[0].clone())
            return (instead[len(found) - 1].clone(), *args[1:]) if instead else None

        with ExitStack() as hooks:
            for module in model.modules():
                hooks.enter_context(module.register_forward_pre_hook(hook))
            run(trial)
        return found

    exact = attended(wide)
    for n, (rounded, right) in enumerate(zip(attended(dtypes, exact), exact, strict=False)):
        if not (rounded - right).float().norm() <= ROUNDING_LIMIT * right.float().norm():
            in_float.add(2 * n)
    return [wide[n] if n in in_float else dtype for n, dtype in enumerate(dtypes)]
