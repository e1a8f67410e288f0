"""A model with its examples, and how to get one from `file.py:function`."""

import inspect
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import module_from_spec, spec_from_file_location
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from ...errors import CompileError


@dataclass(frozen=True)
class Recipe:
    """The first arguments of `stepwell.compile`."""

    model: Any
    args: Any = ()
    kwargs: Mapping[str, Any] | None = None
    dynamic_shapes: Any = None

    def with_examples(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Recipe":
        return replace(self, args=tuple(args), kwargs=kwargs)


def from_python(file: Path, name: str, needs_examples: bool) -> Recipe:
    """Loads the recipe that `name` gives in a Python file.

    A callable that takes no arguments is called to build the model. Anything else is the model.
    """
    if not name:
        raise CompileError(f"Say which function in {file} builds the model, as in {file}:build.")
    module = _imported(file)
    try:
        found = attrgetter(name)(module)
    except AttributeError:
        raise CompileError(f"{file} has no {name}. Name one of its functions.") from None
    if _is_builder(found):
        with _blaming(file):
            found = found()
    if not isinstance(found, tuple):
        if needs_examples and callable(found) and not isinstance(found, ExportedProgram):
            raise CompileError(
                f"{file}:{name} gives no example inputs. Add --input, or return (model, args)."
            )
        return Recipe(found)
    if not 2 <= len(found) <= 4:
        raise CompileError(
            f"{file}:{name} gives {len(found)} value(s). "
            "Return (model, args), perhaps followed by kwargs and dynamic_shapes."
        )
    return Recipe(found[0], (), *found[1:3]) if isinstance(found[1], Mapping) else Recipe(*found)


def _is_builder(found: Any) -> bool:
    if isinstance(found, torch.nn.Module):
        return False
    try:
        inspect.signature(found).bind()
    except (TypeError, ValueError):
        return False
    return True


def _imported(file: Path) -> Any:
    """Imports the file with its neighbours importable, like a script, but not as `__main__`."""
    if not file.is_file():
        raise CompileError(f"There is no file {file}.")
    name = file.stem if file.stem not in sys.modules and file.stem.isidentifier() else "_model"
    spec: Any = spec_from_file_location(name, file)
    sys.path.insert(0, str(file.resolve().parent))
    sys.modules[name] = module = module_from_spec(spec)
    with _blaming(file):
        spec.loader.exec_module(module)
    return module


@contextmanager
def _blaming(file: Path) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f":{x.lineno}" for x in frames if Path(x.filename).resolve() == file.resolve()]
        where = f"{file}{''.join(lines[-1:])}"
        raise CompileError(f"{where} raised {type(error).__name__}: {error}") from error
