"""Converts a PyTorch model to the `aten` level. Nothing outside this folder imports torch.

entry.py has the steps in order. capture/ traces the model, on a copy that state/ makes and watches.
shapes/ finds the sizes for which that trace holds, and traces again at the others. decompositions/
and importer/ turn each trace into IR. comparison/ runs it beside the model, which can only refuse.

A layer that equals an earlier one costs little, since each distinct call is traced and decomposed
once. Its Python still runs and its calls still get their nodes, so layers that differ cannot be
mixed up.
"""

from . import torch_compat as torch_compat  # first, since it refuses a PyTorch that is too old
