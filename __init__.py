"""Stepwell compiles a PyTorch model to one native CPU function."""

from typing import TYPE_CHECKING, Any

from .errors import ArtifactError, CompileError, Error, InputError

if TYPE_CHECKING:
    from .compiler.driver import compile

__all__ = ["ArtifactError", "CompileError", "Error", "InputError", "compile"]


def __getattr__(name: str) -> Any:
    # The compiler pulls in torch and xDSL, which take seconds and which the runtime does not need.
    if name == "compile":
        from .compiler.driver import compile

        return compile
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
