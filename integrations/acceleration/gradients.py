"""Compiled code has no backward pass, so asking for gradients raises instead of giving zeros."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch.fx import GraphModule

from ...errors import InputError
from .calls import tensors_in

_ADVICE = "Train the original model, and accelerate it afterwards."


def refuse_training(module: torch.nn.Module, inputs: Sequence[Any]) -> None:
    name = type(module).__name__
    # An exported graph, such as PT2E's, has its mode in its operators, and refuses `.eval()`.
    if module.training and not (isinstance(module, GraphModule) and "eval" in vars(module)):
        raise InputError(
            f"This {name} is in training mode, and Stepwell compiles inference.\n"
            f"Call .eval() on it. {_ADVICE}"
        )
    if torch.is_grad_enabled() and any(_asks_for_a_gradient(x) for x in inputs):
        raise InputError(
            f"An input of this {name} requires a gradient, which compiled code does not compute.\n"
            "Detach it, call under torch.no_grad(), or use the original model."
        )


def _asks_for_a_gradient(input: Any) -> bool:
    """Whether `input` is a plain leaf tensor that requires a gradient.

    Any other tensor may require one only because it comes from a model's weights.
    """
    return type(input) is torch.Tensor and input.requires_grad and input.is_leaf


def refuse_backward(result: Any, module: torch.nn.Module, inputs: Sequence[Any]) -> None:
    """Give the results a backward that raises, if autograd would have recorded the call."""
    if not torch.is_grad_enabled():
        return
    sources = chain(inputs, module.parameters())
    source = next((x for x in sources if torch.is_tensor(x) and x.requires_grad), None)
    for output in tensors_in(result) if source is not None else ():
        is_new = torch.is_tensor(output) and not any(output is x for x in inputs)
        if is_new and output.is_floating_point():
            _NoBackward.apply(output, source)


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(output)
        return output

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise InputError(
            f"An accelerated model computes no gradients.\n{_ADVICE} "
            "To train only what follows it, call it under torch.no_grad()."
        )
