"""Page-aligned blocks, for the weights and the arenas."""

import ctypes
import mmap
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from .threads.quotas import usable_bytes

_MUCH = 64 << 20
PAGE, HUGE_PAGE = 4096, 2 << 20
first_byte: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer


def allocate(size: int, may_be_huge: bool = True) -> np.ndarray:
    """Allocate zeroed bytes, on huge pages if possible, since products stream through a lot."""
    huge = may_be_huge and size >= HUGE_PAGE
    try:
        pages = mmap.mmap(-1, max(size, 1) + huge * HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"the system refuses {size:,} bytes") from error
    block = np.frombuffer(pages, np.uint8)
    start = -address_of(block) % HUGE_PAGE if huge else 0
    if huge and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # only whole ones: the rest of a last one would be wasted
            pages.madvise(mmap.MADV_HUGEPAGE, start, size - size % HUGE_PAGE)
    elif not may_be_huge and hasattr(mmap, "MADV_NOHUGEPAGE"):
        with suppress(OSError):
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    return block[start : start + size]


def require_room(size: int) -> None:
    """Raise `MemoryError` if `size` bytes cannot fit. The check is slow, so small sizes skip it."""
    if size >= _MUCH and size > (usable := usable_bytes()):
        raise MemoryError(f"{size:,} bytes are needed, and this process may use {usable:,}")


def copy_of(data: np.ndarray) -> np.ndarray:
    block = allocate(len(data))
    block[:] = data
    return block


def address_of(array: np.ndarray) -> int:
    try:
        return ctypes.addressof(first_byte(array))  # four times as fast as NumPy's own way
    except (TypeError, ValueError, BufferError):  # it is read-only, empty or not contiguous
        return array.ctypes.data
