"""Fork-safe locks. A child inherits a lock without its holder, so a fork takes each first.

All are reentrant. A signal handler or a finaliser can run in a thread that holds any of them, and
may call, reset, pickle or fork. That happens only between two native calls, when state is whole.
"""

import os
import threading
import time
from contextlib import ExitStack
from weakref import WeakSet

import llvmlite.binding as llvm

# torch.export works by swapping global state, and a child forked meanwhile would keep it so.
COMPILING = threading.RLock()
LINKING = threading.RLock()
# llvmlite holds it during every call into LLVM.
_IN_LLVM = llvm.ffi.lib._lock._lock
_FIRST_WAIT_SECONDS, _MOST_INTERRUPTIONS = 0.1, 100
_state_locks: WeakSet["threading.RLock"] = WeakSet()


class _Forks(threading.local):
    def __init__(self) -> None:
        self.in_progress: list[ExitStack] = []
        """The locks that each fork in progress holds. A signal handler may fork during a fork."""


_forks = _Forks()


def new_state_lock() -> "threading.RLock":
    with LINKING:  # so that none appears behind the back of a fork
        _state_locks.add(lock := threading.RLock())
    return lock


def _try_to_take_all(held: ExitStack, seconds: float) -> bool:
    def take(lock: "threading.RLock") -> bool:
        if is_taken := lock.acquire(timeout=seconds):
            held.callback(lock.release)
        return is_taken

    held.enter_context(COMPILING)
    return take(LINKING) and all(map(take, [*_state_locks, _IN_LLVM]))


def _take_all() -> None:
    """Take all locks before a fork.

    Python forks even if this raises, so an error from a signal handler is deferred until then.
    """
    _forks.in_progress.append(held := ExitStack())
    seconds, errors = _FIRST_WAIT_SECONDS, list[BaseException]()
    while len(errors) < _MOST_INTERRUPTIONS:
        try:
            if _try_to_take_all(held, seconds):
                break
            held.close()  # the holder of the missing lock may be waiting for one of these
            time.sleep(seconds / 10)
            seconds *= 2
        except BaseException as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _release_all() -> None:
    _forks.in_progress.pop().close()


os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
