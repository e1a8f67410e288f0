"""Keeps PyTorch's worker threads from taking the cores of ours."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def pytorch_on_one_thread() -> Iterator[None]:
    """After each parallel operator, OpenMP's workers spin for longer than a compiled step takes.

    OpenMP keeps its limit for each thread. `torch.set_num_threads` would also reach other threads.
    """
    usual, limit = torch.get_num_threads(), getattr(ctypes.CDLL(None), "omp_set_num_threads", int)
    limit(1)
    try:
        yield
    finally:
        limit(usual)
