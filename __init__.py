"""Stepwell compiles a PyTorch model to one native CPU function."""

from typing import TYPE_CHECKING

from .errors import ArtifactError, CompileError, Error, InputError

__all__ = [
    "ArtifactError",
    "CompileError",
    "Error",
    "InputError",
    "LanguageModel",
    "accelerate",
    "compile",
    "generate",
    "load",
]
_NEEDING_THE_COMPILER = {
    "LanguageModel": "integrations.generation.language_model",
    "accelerate": "integrations.acceleration.accelerate",
    "compile": "compiler.driver",
    "generate": "integrations.generation.language_model",
}

if TYPE_CHECKING:
    from .compiler.driver import compile
    from .integrations.acceleration.accelerate import accelerate
    from .integrations.generation.language_model import LanguageModel, generate
    from .runtime.loading import load
else:

    def __getattr__(name: str) -> object:
        # The compiler pulls in torch and xDSL, which take seconds and may not be installed.
        if name in _NEEDING_THE_COMPILER:
            from .compiler.installed import from_compiler

            return from_compiler(f"{__name__}.{_NEEDING_THE_COMPILER[name]}", name)
        if name == "load":
            from .runtime.loading import load

            return load
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
