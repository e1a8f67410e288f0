"""An install that only loads saved files has neither PyTorch nor xDSL."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from ..errors import CompileError


def require_compiler() -> None:
    if missing := [name for name in ("torch", "xdsl") if find_spec(name) is None]:
        raise CompileError(
            f"Compiling needs {' and '.join(missing)}, which this Python lacks.\n"
            "Install Stepwell with its dependencies, or compile elsewhere and load the saved file."
        )


def compiler() -> Callable[..., Any]:
    """`stepwell.compile`, or else a function that says what it needs."""
    try:
        require_compiler()
    except CompileError:
        return lambda *_, **__: require_compiler()
    from .driver import compile

    return compile
