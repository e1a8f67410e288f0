"""Asks Linux whether anything has written to some pages of this process.

The pages are write-protected with a userfaultfd in its asynchronous mode. The first write to one
lifts the protection inside the kernel, with no signal and no handler, and the `PAGEMAP_SCAN` ioctl
finds the pages that have lost it. That needs Linux 6.7, and a sandbox may forbid it.
"""

import ctypes
import mmap
import os
import platform
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from ..forks import new_state_lock

# The numbers and the records are those of <linux/userfaultfd.h> and <linux/fs.h>.
_SYSTEM_CALL = {"x86_64": 323, "aarch64": 282}
_UFFDIO_API, _UFFDIO_REGISTER, _UFFDIO_UNREGISTER = 0xC018AA3F, 0xC020AA00, 0x8010AA01
_UFFDIO_WRITEPROTECT, _PAGEMAP_SCAN = 0xC018AA06, 0xC0606610
_UFFD_API, _UFFD_USER_MODE_ONLY = 0xAA, 1
_FEATURE_WP_UNPOPULATED, _FEATURE_WP_ASYNC = 1 << 13, 1 << 15
_REGISTER_MODE_WP, _WRITEPROTECT_MODE_WP = 2, 1
_SCAN_CHECK_WPASYNC, _PAGE_IS_WRITTEN = 2, 2

# A call takes microseconds, and getting the GIL back from a busy thread milliseconds.
_libc = ctypes.PyDLL(None)
_ioctl = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_ulong, ctypes.c_void_p)(
    ("ioctl", _libc)
)
_polling = new_state_lock()


class _ScanRequest(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in (
            *("size", "flags", "start", "end", "walk_end", "vec", "vec_len", "max_pages"),
            *("category_inverted", "category_mask", "category_anyof_mask", "return_mask"),
        )
    )


class _Descriptors(NamedTuple):
    faults: int
    pagemap: int


class Pages:
    """The whole pages between two addresses, in a mapping that no other process can write."""

    def __init__(self, start: int, end: int) -> None:
        self.start, self.end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        self._version, self._found = 0, _words(0, 0, 0)
        self._scan = _ScanRequest(
            size=ctypes.sizeof(_ScanRequest),
            flags=_SCAN_CHECK_WPASYNC,  # so that it fails on memory that is not registered
            start=self.start,
            end=self.end,
            vec=ctypes.addressof(self._found),
            vec_len=1,
            max_pages=1,
            category_mask=_PAGE_IS_WRITTEN,
            return_mask=_PAGE_IS_WRITTEN,
        )
        self._scan_address = ctypes.addressof(self._scan)
        with _polling:
            _watched.add(self)
        weakref.finalize(self, _unregister, self.start, self.end)

    def _protect(self, faults: int) -> None:
        """Write-protect the pages, after telling all their watchers: it hides earlier writes."""
        for other in list(_watched):
            if other.start < self.end and self.start < other.end:
                other._version += 1
        length = self.end - self.start
        if not _ioctl(faults, _UFFDIO_REGISTER, _words(self.start, length, _REGISTER_MODE_WP, 0)):
            _ioctl(faults, _UFFDIO_WRITEPROTECT, _words(self.start, length, _WRITEPROTECT_MODE_WP))


_watched: weakref.WeakSet[Pages] = weakref.WeakSet()


def versions_of(ranges: Sequence[Pages]) -> list[int]:
    """For each range, a number that is the same as before only if nothing has written there."""
    with _polling:
        descriptors = _descriptors() if ranges else None
        for pages in ranges:
            if descriptors is None:
                pages._version += 1
            elif _ioctl(descriptors.pagemap, _PAGEMAP_SCAN, pages._scan_address):
                pages._protect(descriptors.faults)
        return [pages._version for pages in ranges]


def _unregister(start: int, end: int) -> None:
    if descriptors := _descriptors():
        _ioctl(descriptors.faults, _UFFDIO_UNREGISTER, _words(start, end - start))


@cache
def _descriptors() -> _Descriptors | None:
    if sys.platform != "linux" or (number := _SYSTEM_CALL.get(platform.machine())) is None:
        return None
    flags = os.O_CLOEXEC | _UFFD_USER_MODE_ONLY
    if (faults := _libc.syscall(ctypes.c_long(number), ctypes.c_long(flags))) < 0:
        return None
    features = _FEATURE_WP_UNPOPULATED | _FEATURE_WP_ASYNC
    if not _ioctl(faults, _UFFDIO_API, _words(_UFFD_API, features, 0)):
        with suppress(OSError):
            return _Descriptors(faults, os.open("/proc/self/pagemap", os.O_RDONLY))
    os.close(faults)
    return None


# Those that a child inherits stand for its parent's memory.
os.register_at_fork(after_in_child=_descriptors.cache_clear)


def _words(*values: int) -> Any:
    return (ctypes.c_uint64 * len(values))(*values)
