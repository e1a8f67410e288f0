"""The locks. A child inherits one without the thread that holds it, so a fork takes each first.

A thread that needs several takes them in the order in which a fork does.
"""

import os
import threading
from contextlib import ExitStack
from weakref import WeakSet

import llvmlite.binding as llvm

# torch.export works by swapping global state, and a child forked meanwhile would keep it so.
COMPILING = threading.RLock()
LINKING = threading.RLock()
_state_locks: WeakSet["threading.Lock"] = WeakSet()
_forking = threading.local()


def new_state_lock() -> "threading.Lock":
    with LINKING:  # so that none appears behind the back of a fork
        _state_locks.add(lock := threading.Lock())
    return lock


def _take_all() -> None:
    held = _forking.held = ExitStack()
    held.enter_context(COMPILING)
    held.enter_context(LINKING)
    for lock in list(_state_locks):
        held.enter_context(lock)
    held.enter_context(llvm.ffi.lib._lock)  # llvmlite holds it during every call into LLVM


def _release_all() -> None:
    _forking.held.close()


os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
