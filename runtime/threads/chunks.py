"""Splits work on many bytes among the cores. It must release the GIL, as reading and zlib do."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from ..memory import HUGE_PAGE
from .affinity import allowed_cores
from .quotas import usable_cores

Result = TypeVar("Result")
_LEAST_CHUNK = 2 * HUGE_PAGE


def map_chunks(work: Callable[[slice], Result], size: int) -> list[Result]:
    """The results of `work` for slices that cover `size` bytes, in their order."""
    if size < 2 * _LEAST_CHUNK:
        return [work(slice(0, size))]
    step, cores = max(_LEAST_CHUNK, -(-size // usable_cores())), allowed_cores()
    chunks = [slice(start, min(start + step, size)) for start in range(0, size, step)]
    results: dict[int, Result] = {}

    def help_with(n: int) -> None:
        with suppress(AttributeError, OSError):
            os.sched_setaffinity(0, cores)
        with suppress(Exception):  # the caller does this chunk again, and gets the error
            results[n] = work(chunks[n])

    threads: list[threading.Thread] = []
    with suppress(RuntimeError):  # the system has no more threads
        for n in range(1, len(chunks)):
            (thread := threading.Thread(target=help_with, args=[n], daemon=True)).start()
            threads.append(thread)
    results[0] = work(chunks[0])
    for thread in threads:
        thread.join()
    return [results[n] if n in results else work(chunk) for n, chunk in enumerate(chunks)]
