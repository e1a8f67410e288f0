"""Sees which of the user's functions a copy runs in their original form.

No name leads to a global hook, to a registered function, or to a method such as `__getitem__`.
"""

import gc
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType
from typing import Any

from .bytecode import with_inner
from .copying import Copier


@contextmanager
def watching(copier: Copier, known: Iterable[CodeType], reached: list[Any]) -> Iterator[None]:
    """Adds to `reached` each uncopied user function that runs and is not `known`.

    The classes of its arguments are added too.
    """
    copied, seen = copier.made(), {id(x): x for code in known for x in with_inner(code)}
    found: list[FrameType] = []

    def note(frame: FrameType, *_: object) -> None:
        code, scope = frame.f_code, frame.f_globals
        if id(code) in seen or id(scope) in copied:
            return
        seen[id(code)] = code
        is_generated = "__file__" not in scope and not copier.has_copied(scope)
        if not is_generated and copier.own.has_file(code.co_filename, scope):
            found.append(frame)
            reached.extend({type(x) for x in frame.f_locals.values()})

    tracer = sys.gettrace()
    sys.settrace(note)
    try:
        yield
    finally:
        sys.settrace(tracer)
        for frame in found:  # only the collector is told its function, which has the closure
            functions = (x for x in gc.get_referents(frame) if type(x) is FunctionType)
            reached += [x for x in functions if x.__code__ is frame.f_code]
