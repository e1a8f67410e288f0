"""Keeps PyTorch's worker threads from taking the cores of ours.

OpenMP has a limit for each thread. `torch.set_num_threads` would also reach other threads.
"""

import ctypes
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

import torch

_set_limit = getattr(ctypes.CDLL(None), "omp_set_num_threads", lambda _: None)
_usual: ContextVar[int] = ContextVar("usual")


@contextmanager
def pytorch_on_one_thread() -> Iterator[None]:
    """Limit PyTorch to one OpenMP thread inside this context.

    After each parallel operator, OpenMP's workers spin for longer than a compiled step takes.
    """
    token = _usual.set(_usual.get(torch.get_num_threads()))
    try:
        with _limited_to(1):
            yield
    finally:
        _usual.reset(token)


def pytorch_on_its_usual_threads() -> AbstractContextManager[None]:
    return _limited_to(_usual.get(torch.get_num_threads()))


@contextmanager
def _limited_to(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    _set_limit(count)
    try:
        yield
    finally:
        _set_limit(before)
