"""`round_to_grid`: what `quantize_dynamic` does to the input of each product."""

import torch
from torch import Tensor

from ...torch_compat import dynamic_grid
from ..table import LIBRARY

ALL_STEPS = 255

LIBRARY.define("round_to_grid(Tensor input, int steps) -> Tensor")


@torch.library.register_fake("stepwell::round_to_grid", lib=LIBRARY)
def _shape(input: Tensor, steps: int) -> Tensor:
    return input.new_empty(input.shape)


@torch.library.impl(LIBRARY, "round_to_grid", "CPU")
def round_to_grid(input: Tensor, steps: int) -> Tensor:
    """For the comparison with the model, and for `verify`."""
    if not input.numel() or not input.isfinite().all():
        return input.new_full(input.shape, torch.nan)
    exact, zero = dynamic_grid(input, steps < ALL_STEPS)
    scale = torch.tensor(exact, dtype=torch.float32)
    codes = (input.double() * (1 / scale) + zero).float().round().clamp(0, ALL_STEPS)
    return ((codes - zero) * scale).contiguous()
