"""A digest of the Python that a model runs, for a cache key that needs no export.

One call shows only the branches that it takes. So the digest has the whole file of each module
that the call enters, and of each module that those import. It also has the code that did run, with
the values that it names, since a patch or an edit after the import is in no file.
"""

import gc
import hashlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

# The cache's key has the versions of these already.
_VERSIONED = {"torch", "numpy", "stepwell", *sys.stdlib_module_names}
_SCALARS = type(None), bool, int, float, complex, str, bytes


def digest_of_code(run: Callable[[], object], classes: Iterable[type]) -> str:
    """A digest of the code that `run` executes, and of the files that it reaches.

    `classes` are those of the objects that `run` uses, whose constructors ran earlier.
    """
    calls = _calls_in(run)
    roots = {base.__module__ for kind in set(classes) for base in kind.__mro__}
    files = _files_reached(roots | {module for module, _ in calls})
    return hashlib.sha256(ascii([sorted(calls), files]).encode()).hexdigest()


def _plain_values(named: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that are numbers, strings or collections of them: alike in any process."""
    return {name: value for name, value in named.items() if _is_plain(value)}


def _is_plain(value: object, depth: int = 4) -> bool:
    if type(value) in _SCALARS:
        return True
    if depth and isinstance(value, tuple | list | dict):
        parts = value.items() if isinstance(value, dict) else value
        return all(_is_plain(part, depth - 1) for part in parts)
    return False


def _calls_in(run: Callable[[], object]) -> set[tuple[str, str]]:
    """Trace `run`, and return the module and a description of each function that it calls."""
    calls, described = set[tuple[str, str]](), set[CodeType]()

    def note(frame: FrameType, *_: object) -> None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if code not in described and not _is_versioned(module):
            described.add(code)
            # The locals are still only the arguments, with their defaults, and the closure.
            values = _globals_named(code, frame.f_globals), _plain_values(frame.f_locals)
            calls.add((module, ascii([_instructions(code), values])))

    tracer, collects = sys.gettrace(), gc.isenabled()
    gc.disable()  # the finalisers of unrelated objects would count as the model's code
    sys.settrace(note)
    try:
        run()
    finally:
        sys.settrace(tracer)
        if collects:
            gc.enable()
    return calls


def _globals_named(code: CodeType, own: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The plain values that the code names in its own module, and in the modules that it names."""
    modules = [x for x in map(own.get, code.co_names) if issubclass(type(x), ModuleType)]
    scopes = [own, *(vars(x) for x in modules if not _is_versioned(vars(x)["__name__"]))]
    return [_plain_values({x: scope[x] for x in code.co_names if x in scope}) for scope in scopes]


def _instructions(code: object) -> object:
    if isinstance(code, CodeType):
        return code.co_qualname, code.co_code, code.co_names, [*map(_instructions, code.co_consts)]
    return sorted(map(ascii, code)) if isinstance(code, frozenset) else code


def _files_reached(roots: set[str]) -> list[tuple[str, str]]:
    """The name and the digest of each of these modules, and of all that they import."""
    seen, waiting, digests = set(roots), list(roots), dict[str, str]()
    while waiting:
        module = sys.modules.get(name := waiting.pop())
        if module is None or _is_versioned(name):
            continue
        with suppress(OSError, KeyError, TypeError):  # it is built in, or was typed at a prompt
            digests[name] = hashlib.sha256(Path(vars(module)["__file__"]).read_bytes()).hexdigest()
        new = set(_imported_by(module)) - seen
        seen |= new
        waiting += new
    return sorted(digests.items())


def _imported_by(module: ModuleType) -> Iterator[str]:
    # What a package holds depends on which of its parts the rest of the process has imported.
    if "__path__" in vars(module):
        return
    for value in list(vars(module).values()):
        if issubclass(kind := type(value), ModuleType):
            yield vars(value)["__name__"]
        elif issubclass(kind, type | FunctionType | MethodType):
            yield str(value.__module__)
        else:  # such as a function behind `lru_cache`
            wrapped = inspect.getattr_static(value, "__wrapped__", None)
            yield str(wrapped.__module__ if isinstance(wrapped, FunctionType) else kind.__module__)


def _is_versioned(module: str) -> bool:
    return module.partition(".")[0] in _VERSIONED
