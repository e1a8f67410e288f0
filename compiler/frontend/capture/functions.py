"""Gives a function, or a `forward`, the form that torch.export needs."""

import functools
import inspect
from collections.abc import Callable, Iterable
from keyword import iskeyword
from typing import Any

import torch


class FunctionModule(torch.nn.Module):
    """Wraps a function as a module, with the function's signature and the modules that it names.

    Export treats the buffers of any other module as constants, which cannot be written.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        for name, value in _named_by(function).items():
            if isinstance(value, torch.nn.Module) and not hasattr(self, name):
                self.add_module(name, value)

        def forward(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        try:
            inspect.signature(function)
            self.forward = functools.wraps(function)(forward)
        except ValueError:  # a built-in, such as torch.relu
            self.forward = forward


def _named_by(function: Callable[..., Any]) -> dict[str, object]:
    if inspect.ismethod(function):
        return {"model": function.__self__}
    try:
        variables = inspect.getclosurevars(function)
    except (TypeError, ValueError):  # it is no Python function, or a variable has no value yet
        return {}
    return {**variables.globals, **variables.nonlocals}


def spell_out_keywords(module: torch.nn.Module, names: Iterable[str]) -> None:
    """Replaces `forward` by one whose signature lists these keyword arguments by name.

    Export fails on dynamic axes that reach it through `**kwargs`.
    """
    forward, signature = module.forward, inspect.signature(module.forward)
    own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    extra = [name for name in names if name not in {p.name for p in own}]
    if not extra or not all(name.isidentifier() and not iskeyword(name) for name in extra):
        return

    @functools.wraps(forward)
    def spelled_out(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    named = (inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in extra)
    vars(spelled_out)["__signature__"] = signature.replace(parameters=[*own, *named])
    module.forward = spelled_out
