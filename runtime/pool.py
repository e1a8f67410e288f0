"""Loads the worker threads of pool.ll, and says how many of them a process should use."""

import ctypes
import math
import os
import platform
import threading
import zlib
from pathlib import Path
from typing import Any

from ..errors import Error
from . import jit

ENTRIES = "stepwell_parallel", "stepwell_forget_workers"
_lock, _loaded = threading.Lock(), list[Any]()


def parallel_entry(code: bytes, version: int) -> int:
    """The address of `stepwell_parallel`. No thread starts until a kernel needs it.

    `code` is some version of pool.ll, compiled. If it is this one, that saves 25 ms.
    """
    with _lock:
        if not _loaded:
            source = source_for(platform.machine())
            pool = jit.link(code if version == version_of(source) else source, ENTRIES, {})
            jit.keep_forever(pool)
            forget = ctypes.CFUNCTYPE(None)(pool["stepwell_forget_workers"])
            os.register_at_fork(after_in_child=forget)
            _loaded.append(pool)
        return _loaded[0]["stepwell_parallel"]


def version_of(source: str) -> int:
    return zlib.crc32(source.encode())


def source_for(architecture: str) -> str:
    hint = "@llvm.x86.sse2.pause()" if architecture == "x86_64" else "@llvm.aarch64.isb(i32 15)"
    source = Path(__file__).with_name("pool.ll").read_text()
    return source + f"define internal void @relax() nounwind {{ call void {hint} ret void }}"


def check_threads(threads: object, error: type[Error]) -> None:
    if threads is not None and (type(threads) is not int or threads < 1):
        raise error(
            f"threads must be a whole number from 1 up, but is {threads!r}. "
            "Leave it out to use every core that this process may."
        )


def usable_cores() -> int:
    """The cores in this process's affinity mask, or fewer if a cgroup's quota allows fewer."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return max(1, math.ceil(min([cores, *cgroup_quotas(Path("/"))])))


def cgroup_quotas(root: Path) -> list[float]:
    """The CPU limits, in cores, of this process's control groups and of their ancestors."""
    quotas: list[float] = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        path = Path(group.lstrip("/"))
        for ancestor in (path, *path.parents):
            folder = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / ancestor
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            numbers = " ".join(_read(folder / name) for name in files).split()
            if len(numbers) == 2 and numbers[0].isdigit():  # no limit reads "max" or "-1"
                quotas.append(int(numbers[0]) / int(numbers[1]))
    return quotas


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
