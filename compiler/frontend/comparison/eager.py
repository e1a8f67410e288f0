"""Runs the model itself in PyTorch, and leaves it as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..capture.captured import Captured, tracing
from ..capture.faithful import autocast_restored
from ..state.isolation import Original
from ..torch_compat import dynamo_switched, warnings_ignored


@contextmanager
def running_eagerly(captured: Captured) -> Iterator[torch.nn.Module]:
    """Yields a copy of the model, with weights and state of its own.

    The user has not asked for these calls, and so gets none of their warnings.
    """
    with tracing(), autocast_restored(), dynamo_switched(is_on=False), warnings_ignored():
        original = captured.original or Original(captured.program.module())
        with original.copy_to_run() as model:
            yield model
