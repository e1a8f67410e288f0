"""Finds the classes that a registry knows by their identity, and so would not know a copy of."""

import abc
import gc
from collections.abc import Iterator

from ..torch_compat import pytree
from .own_code import CodeCopier


def registered_classes(copier: CodeCopier) -> list[type]:
    """The copied classes that are registered, as for pytrees, `singledispatch` or an ABC."""
    if not copier.classes:  # the search reads the whole heap
        return []
    holders = (x for x in gc.get_referrers(*copier.classes) if not copier.has_copied(x))
    tables = [x for x in holders if type(x) in (dict, set, frozenset)]
    tables.append(pytree.SUPPORTED_NODES)  # after `gc.freeze`, the collector does not list it
    virtual = set(map(id, _virtual_bases_and_subclasses()))
    return [x for x in copier.classes if id(x) in virtual or any(x in table for table in tables)]


def _virtual_bases_and_subclasses() -> Iterator[object]:
    waiting: list[type] = [object]
    while waiting:
        kind = waiting.pop()
        waiting += (x for x in type.__subclasses__(kind) if x.__base__ is kind)
        if "_abc_impl" in vars(kind):
            for subclass in abc._get_dump(kind)[0]:  # pyright: ignore[reportAttributeAccessIssue]
                yield from (kind, subclass())
