"""Runs the model itself in PyTorch, and leaves it as it was."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..capture.captured import Captured, tracing
from ..decompositions import autocast_restored
from ..state.isolation import Original


@contextmanager
def running_eagerly(captured: Captured) -> Iterator[torch.nn.Module]:
    """Yields a copy of the model, with weights and state of its own."""
    with tracing(), autocast_restored(), torch.compiler.set_stance("force_eager"):
        warnings.simplefilter("ignore")  # the user has not asked for these calls
        original = captured.original or Original(captured.given_program.module())
        with original.copy_to_run() as model:
            yield model
