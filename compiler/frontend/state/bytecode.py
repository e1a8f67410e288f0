"""The names that a function's code uses, with those of the functions inside it."""

import dis
import functools
from dataclasses import dataclass
from itertools import pairwise
from types import CodeType

ANY_NAME = "*"
_ASSIGNING_BY_STRING = {"setattr", "delattr", "globals", "vars", "exec"}
_FILLING = {"append", "extend", "setdefault", "update"}


@dataclass(frozen=True)
class Names:
    globals: tuple[str, ...]
    all: tuple[str, ...]
    """With those of attributes."""
    assigned: tuple[str, ...]
    """What it assigns to, but for locals and attributes of `self`. It may hold `ANY_NAME`."""
    filled: tuple[str, ...]
    """All the names of the code that stores an item somewhere."""
    imported: tuple[str, ...]
    """Each part of the names in its import statements, or `ANY_NAME`."""


@functools.lru_cache(4096)
def names_in(code: CodeType) -> Names:
    used, assigned, imported = list[str](), list[str](), list[str]()
    names, fills = list(code.co_names), not _FILLING.isdisjoint(code.co_names)
    for last, instruction in pairwise(dis.get_instructions(code)):
        action, _, place = instruction.opname.partition("_")
        if place == "ATTR" and last.opname == "LOAD_FAST" and last.argval == "self":
            continue
        fills |= instruction.opname == "STORE_SUBSCR"
        if place == "GLOBAL":
            used.append(instruction.argval)
        if action in ("STORE", "DELETE") and place in ("GLOBAL", "ATTR", "DEREF"):
            assigned.append(instruction.argval)
        if action == "IMPORT" and place in ("NAME", "FROM"):
            imported += instruction.argval.split(".")
    for inner in (names_in(x) for x in code.co_consts if isinstance(x, CodeType)):
        used += inner.globals
        names += inner.all
        assigned += inner.assigned
        imported += inner.imported
        fills |= bool(inner.filled)
    assigned = [x for x in assigned if x not in code.co_cellvars or x in names]
    if _ASSIGNING_BY_STRING.intersection(used):
        assigned.append(ANY_NAME)
    if "import_module" in names or "__import__" in used or {"sys", "modules"} <= {*names}:
        imported.append(ANY_NAME)
    lists = used, names, assigned, names if fills else [], imported
    return Names(*(tuple(dict.fromkeys(x)) for x in lists))
