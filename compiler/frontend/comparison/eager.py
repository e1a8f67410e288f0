"""Runs the model itself in PyTorch, and leaves it as it was."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from ..capture.captured import Captured, tracing
from ..capture.faithful import autocast_restored
from ..fx.calls import draws_random_numbers
from ..state.isolation import Original
from ..torch_compat import dynamo_switched, seeding_replaced, warnings_ignored
from .fixed_noise import FixedNoise


def running_eagerly(captured: Captured) -> AbstractContextManager[torch.nn.Module]:
    with warnings_ignored():
        original = captured.original or Original(captured.program.module())
    return running_a_copy(original, draws_random_numbers(captured.program.graph_module))


@contextmanager
def running_a_copy(original: Original, may_be_random: bool) -> Iterator[torch.nn.Module]:
    """Yields a copy of the model, with weights and state of its own.

    The user has not asked for these calls, and so gets none of their warnings.
    """
    with tracing(), autocast_restored(), dynamo_switched(is_on=False), warnings_ignored():
        noise = FixedNoise() if may_be_random else nullcontext()
        with original.copy_to_run() as model, noise, seeding_replaced(lambda: None):
            yield model
