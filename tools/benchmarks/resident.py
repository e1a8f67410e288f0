"""The resident memory of this process, on Linux."""

import ctypes
import gc
from contextlib import suppress
from pathlib import Path


def reset_peak() -> int | None:
    """Returns the resident bytes now, or None where the system keeps no peak that can be reset."""
    gc.collect()
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None
    return _read("VmRSS")


def peak() -> int:
    return _read("VmHWM")


def _read(counter: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{counter}:")[1].split()[0])
