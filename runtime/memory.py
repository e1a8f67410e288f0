"""Page-aligned blocks, for the weights and the arenas."""

import mmap
from contextlib import suppress

import numpy as np

HUGE_PAGE = 2 << 20


def allocate(size: int) -> np.ndarray:
    """Zeroed bytes, on huge pages where the system gives them: products stream through a lot."""
    huge = size >= HUGE_PAGE
    try:
        pages = mmap.mmap(-1, max(size, 1) + huge * HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {size:,} bytes") from error
    if huge and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    block = np.frombuffer(pages, np.uint8)
    start = -address_of(block) % HUGE_PAGE if huge else 0
    return block[start : start + size]


def address_of(array: np.ndarray) -> int:
    return array.ctypes.data
