"""A plain function as the module that torch.export needs."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch


class FunctionModule(torch.nn.Module):
    """It has the function's own parameter names, and owns the modules that the function names.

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
