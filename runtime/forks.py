"""A child inherits a lock, but not the thread that holds it. So a fork takes each first."""

import os
import threading
import weakref
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeVar

Lock = TypeVar("Lock", bound=AbstractContextManager[Any])
_locks: dict[Any, None] = {}
_forking, _one_fork_at_a_time = threading.local(), threading.Lock()


def awaited_by_forks(lock: Lock) -> Lock:
    """A fork takes the newest first. So who holds this one may take older ones, but no newer."""
    _locks[weakref.ref(lock, _locks.__delitem__)] = None
    return lock


def _take_all() -> None:
    _forking.held, taken = ExitStack(), set[object]()
    _forking.held.enter_context(_one_fork_at_a_time)
    while pending := [known for known in _locks.copy() if known not in taken]:
        for known in reversed(pending):  # more may come while it waits
            taken.add(known)
            if (lock := known()) is not None:
                _forking.held.enter_context(lock)


def _release_all() -> None:
    _forking.held.close()


os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
