import math

import pytest

from stepwell.runtime.threads.quotas import cpu_quotas, usable_bytes


def system(root, groups, files, **others):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/self/cgroup": groups} | {f"proc/{name}": text for name, text in others.items()}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("groups", "files", "quotas"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, [1.5]),
        (
            "3:cpu,cpuacct:/",
            {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"},
            [2],
        ),
        (
            "3:cpu:/\n2:memory:/",
            {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"},
            [],
        ),
    ],
)
def test_cpu_quotas(groups, files, quotas, tmp_path):
    assert cpu_quotas(system(tmp_path, groups, files)) == quotas


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "5000"}, 5000),
        ("4:memory:/a\n1:cpu:/", {"memory/a/memory.limit_in_bytes": "7000"}, 7000),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712"}, 100 << 10),
    ],
)
def test_memory_is_the_least_limit_and_the_swap(groups, files, limit, tmp_path):
    assert usable_bytes(tmp_path) == math.inf
    meminfo = "MemTotal:   100 kB\nMemFree:  3 kB\nSwapTotal:    2 kB"
    assert usable_bytes(system(tmp_path, groups, files, meminfo=meminfo)) == limit + 2048
