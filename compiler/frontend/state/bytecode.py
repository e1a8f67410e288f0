"""The names that a function's code uses, with those of the functions inside it."""

import dis
import functools
from collections.abc import Iterator, Set
from dataclasses import dataclass
from itertools import pairwise
from types import CodeType

ANY_NAME = "*"
_ASSIGNING_BY_STRING = {"setattr", "delattr", "globals", "vars", "exec"}
_FILLING = {"append", "extend", "setdefault", "update"}


@dataclass(frozen=True)
class Names:
    globals: tuple[str, ...]
    all: Set[str]
    """All the names that the code uses, those of attributes included."""
    assigned: Set[str]
    """The names assigned to, except locals and attributes of `self`. It may hold `ANY_NAME`."""
    rebound: Set[str]
    """The names in `assigned` that are plainly globals, or attributes of a class or a module."""
    imported: Set[str]
    """Each part of the imported dotted names. `ANY_NAME` means that an import may be computed."""
    fills: bool
    """Whether the code stores an item in some container."""


@functools.lru_cache(4096)
def names_in(code: CodeType) -> Names:
    codes = list(with_inner(code))
    names = {x for inner in codes for x in inner.co_names}
    used, assigned, rebound, imported = list[str](), set[str](), set[str](), set[str]()
    fills = bool(names & _FILLING)
    for last, this in (x for inner in codes for x in pairwise(dis.get_instructions(inner))):
        action, _, place = this.opname.partition("_")
        fills |= this.opname == "STORE_SUBSCR"
        # pytest rewrites an `assert` with names that no source can spell. They lead to all tests.
        if place == "GLOBAL" and this.argval.isidentifier():
            used.append(this.argval)
        if action == "IMPORT" and place in ("NAME", "FROM"):
            imported.update(this.argval.split("."))
        if action not in ("STORE", "DELETE"):
            continue
        if place == "GLOBAL" or (place == "ATTR" and _may_be_a_namespace(last)):
            rebound.add(this.argval)
        if place == "ATTR" and not ("LOAD_FAST" in last.opname and _loaded(last) == "self"):
            assigned.add(this.argval)
        if place == "DEREF" and this.argval in code.co_freevars:
            assigned.add(this.argval)
    if _ASSIGNING_BY_STRING.intersection(used):
        assigned.add(ANY_NAME)
    if {"import_module", "__import__"} & names or {"sys", "modules"} <= names:
        texts = (x for inner in codes for x in inner.co_consts if isinstance(x, str))
        imported.update([ANY_NAME], *(x.split(".") for x in texts))
    return Names(tuple(dict.fromkeys(used)), names, assigned | rebound, rebound, imported, fills)


def with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in (x for x in code.co_consts if isinstance(x, CodeType)):
        yield from with_inner(inner)


def _loaded(load: dis.Instruction) -> object:
    """The last variable that an instruction loads. From Python 3.13 on, one may load two."""
    return load.argval[-1] if isinstance(load.argval, tuple) and load.argval else load.argval


def _may_be_a_namespace(load: dis.Instruction) -> bool:
    """Whether the instruction may load a class or a module.

    It does in `Layer.table`, `type(self).table`, `cls.table` and `self.__class__.table`.
    """
    return load.opname in ("LOAD_GLOBAL", "CALL") or _loaded(load) in ("cls", "__class__")
