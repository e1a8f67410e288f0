"""Stepwell compiles a PyTorch model to one native CPU function."""

from typing import TYPE_CHECKING

from .errors import ArtifactError, CompileError, Error, InputError

__all__ = [
    "ArtifactError",
    "CompileError",
    "Error",
    "InputError",
    "LanguageModel",
    "compile",
    "generate",
    "load",
]

if TYPE_CHECKING:
    from .compiler.driver import compile
    from .compiler.generation.language_model import LanguageModel, generate
    from .runtime.loading import load
else:

    def __getattr__(name: str) -> object:
        # The compiler pulls in torch and xDSL, which take seconds and may not be installed.
        if name in ("compile", "generate", "LanguageModel"):
            from .compiler.installed import from_compiler

            return from_compiler(name)
        if name == "load":
            from .runtime.loading import load

            return load
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
