"""Loads the worker threads of pool.ll, and says how many of them a process should use."""

import ctypes
import math
import os
import platform
import threading
from functools import cache
from pathlib import Path

from . import jit

_lock = threading.Lock()


def parallel_entry() -> int:
    """The address of `stepwell_parallel`. No thread starts until a kernel needs it."""
    with _lock:
        return _load()


@cache
def _load() -> int:
    x86 = platform.machine() == "x86_64"
    hint = "@llvm.x86.sse2.pause()" if x86 else "@llvm.aarch64.isb(i32 15)"
    source = Path(__file__).with_name("pool.ll").read_text()
    source += f"define internal void @relax() nounwind {{ call void {hint} ret void }}"
    pool = jit.link(source, ["stepwell_parallel", "stepwell_forget_workers"], {})
    jit.keep_forever(pool)
    os.register_at_fork(after_in_child=ctypes.CFUNCTYPE(None)(pool["stepwell_forget_workers"]))
    return pool["stepwell_parallel"]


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
