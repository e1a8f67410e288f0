"""How much of the machine this process may use."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from .affinity import allowed_cores

_ROOT = Path("/")


def usable_cores() -> int:
    """The cores in this process's affinity mask, or fewer if a cgroup's quota allows fewer."""
    return max(1, math.ceil(min([len(allowed_cores()), *cpu_quotas(_ROOT)])))


def cpu_quotas(root: Path) -> list[float]:
    """The CPU quota, in cores, of each cgroup that limits this process."""
    found = _limits(root, "cpu", old=["cpu.cfs_quota_us", "cpu.cfs_period_us"], new=["cpu.max"])
    return [quota / period for quota, period in found]


def usable_bytes(root: Path = _ROOT) -> float:
    """The memory and swap that this process may use.

    Linux may grant more than this, and then kills the process that touches it.
    """
    totals = re.findall(r"^(?:Mem|Swap)Total: +(\d+)", _read(root / "proc/meminfo"), re.MULTILINE)
    if len(totals) != 2:
        return math.inf
    memory, swap = (int(kibibytes) << 10 for kibibytes in totals)
    found = _limits(root, "memory", old=["memory.limit_in_bytes"], new=["memory.max"])
    return min([memory, *(limit for (limit,) in found)]) + swap


def _limits(root: Path, controller: str, old: list[str], new: list[str]) -> Iterator[list[int]]:
    """The numbers in the v1 (`old`) or v2 (`new`) files of our cgroups and their ancestors."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        path = Path(group.lstrip("/"))
        for ancestor in (path, *path.parents):
            folder = root / "sys/fs/cgroup" / (controller if controllers else "") / ancestor
            words = " ".join(_read(folder / name) for name in (old if controllers else new)).split()
            if words and all(word.isdigit() for word in words):  # no limit reads "max" or "-1"
                yield list(map(int, words))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
