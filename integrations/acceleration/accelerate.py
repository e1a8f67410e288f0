"""Implements `stepwell.accelerate`."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from ...compiler.driver import Options
from ...compiler.frontend.layers import layers_of_submodules
from ...compiler.frontend.state.copying import copy_of
from ...compiler.frontend.torch_compat import forward_hooks
from ...errors import CompileError
from .forward import CompiledForward
from .inspection import add_inspection

Model = TypeVar("Model")


def accelerate(
    model: Model,
    precision: str = "f32",
    threads: int | None = None,
    target: str | Sequence[str | None] | None = None,
    cache: bool = True,
    keep_float: str | Iterable[str] = (),
) -> Model:
    """A copy of `model`, of the same class, whose `forward` is compiled on its first call.

    It also has the methods `profile` and `report`, unless the model uses those names.

    Args:
        model: An `nn.Module`, or an object that holds some, such as a pipeline of transformers.
        precision, threads, target, cache, keep_float: As for `stepwell.compile`.

    Raises:
        CompileError: If an option is wrong. A call raises it if the model cannot be compiled.
    """
    options = Options(precision, threads, target, cache)
    with torch.inference_mode(False):
        fast, modules = copy_of(model, shares_weights=False)
        if not modules or isinstance(model, type) or type(model).__module__ == "builtins":
            raise CompileError(
                f"Cannot accelerate a {type(model).__name__}. Pass an nn.Module that is no "
                "TorchScript, or an object that holds one.\nFor a function, use stepwell.compile."
            )
        own_kinds = {}
        if "transformers" in sys.modules:  # otherwise none of its models is here
            from ..huggingface.forward import adapt

            own_kinds = adapt(modules)
        if "sentence_transformers" in sys.modules:
            from . import sentence_transformers

            own_kinds |= sentence_transformers.adapt(modules)
    hooks = frozenset(number for module in modules for number in forward_hooks(module))
    layers = layers_of_submodules(modules, keep_float)
    # The library's Python may call any module, as `generate` calls an encoder.
    forwards = list[CompiledForward]()
    for module in modules:
        if _has_forward(module) and (module is fast or _has_weights(module)):
            own = replace(options, layers=layers[module], name=type(module).__name__)
            module.forward = forward = own_kinds.get(module, CompiledForward)(module, own, hooks)
            forwards.append(forward)
    add_inspection(fast, forwards)
    return fast


def _has_forward(module: torch.nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) is not torch.nn.Module.forward


def _has_weights(module: torch.nn.Module) -> bool:
    return any(True for _ in module.parameters()) or any(True for _ in module.buffers())
