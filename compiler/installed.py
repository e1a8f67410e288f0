"""Checks that PyTorch and xDSL are installed: an install that only loads files has neither."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ..errors import CompileError


def require_compiler() -> None:
    if missing := [name for name in ("torch", "xdsl") if find_spec(name) is None]:
        raise CompileError(
            f"Compiling needs {' and '.join(missing)}, which this Python lacks.\n"
            "Install Stepwell with its dependencies, or compile elsewhere and load the saved file."
        )


def from_compiler(module: str, name: str) -> Callable[..., Any]:
    """Imports a public name that needs the compiler, or gives a stub that says what is missing."""
    try:
        require_compiler()
    except CompileError:
        return lambda *_, **__: require_compiler()
    return getattr(import_module(module), name)
