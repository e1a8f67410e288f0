"""Converts a PyTorch model to the `aten` level. Nothing outside this folder imports torch."""

from . import torch_compat as torch_compat  # first, since it refuses a PyTorch that is too old
