"""Operators that a library or the user defines with `torch.library.custom_op`.

Export keeps them whole. Most are written with PyTorch's operators, and can be traced. The others
need a formula from the user.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from ....lowering.to_kernel.operators.table import LOWERINGS, Lowering
from ..fx.calls import targets_in
from ..torch_compat import body_of_custom_operator
from .table import LIBRARY, decomposes

# ATen's can be traced only in bfloat16, and with aligned rows.
LIBRARY.define("grouped_mm(Tensor input, Tensor mat2, Tensor offs) -> Tensor")


@torch.library.register_fake("stepwell::grouped_mm", lib=LIBRARY)
def _shape(input: Tensor, mat2: Tensor, offs: Tensor) -> Tensor:
    return input.new_empty(input.shape[0], mat2.shape[2])


@torch.library.impl(LIBRARY, "grouped_mm", "CPU")
def _in_pytorch(input: Tensor, mat2: Tensor, offs: Tensor) -> Tensor:
    """For the comparison with the model, and for `verify`."""
    *groups, rest = input.tensor_split(offs.tolist())
    return torch.cat([*map(torch.mm, groups, mat2), rest.new_zeros(len(rest), mat2.shape[2])])


@decomposes("_grouped_mm.default")
def _grouped_mm(
    input: Tensor,
    weight: Tensor,
    offs: Tensor | None = None,
    bias: Any = None,
    out_dtype: Any = None,
) -> Any:
    if (
        (input.ndim, weight.ndim) != (2, 3)
        or bias is not None
        or out_dtype not in (None, input.dtype)
    ):
        return NotImplemented
    return torch.ops.stepwell.grouped_mm(input, weight, offs)


# These cannot be traced, but each stands in for an ATen operator.
_STAND_INS = {"transformers.grouped_mm_fallback.default": _grouped_mm}


def users_formula(target: Any) -> Lowering | None:
    lowering = LOWERINGS.get(f"aten.{getattr(target, 'overloadpacket', None)}")
    return lowering if lowering and lowering.is_users else None


def custom_operators(program: ExportedProgram) -> dict[Any, Callable[..., Any]]:
    targets = targets_in(program)
    bodies = {x: body for x in targets if (body := body_of_custom_operator(x)) is not None}
    return {x: _STAND_INS.get(str(x), body) for x, body in bodies.items()}
