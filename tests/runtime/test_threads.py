import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import check, randomised
from torch import nn

import stepwell
from stepwell.runtime.pool import cgroup_quotas


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return randomised(
        nn.Sequential(nn.Linear(96, 200), nn.GELU(), nn.LayerNorm(200), nn.Linear(200, 64))
    )


def test_results_do_not_depend_on_the_number_of_threads(model):
    x = torch.randn(333, 96)
    alone = check(model, x, threads=1)(x)
    for threads in (2, 3, 7):
        compiled = stepwell.compile(model, x, threads=threads)
        assert all(torch.equal(compiled(x), alone) for _ in range(50))


def test_calls_from_many_threads_at_once(model):
    compiled = stepwell.compile(model, torch.randn(5, 96), None, [{0: "rows"}], threads=2)
    inputs = [torch.randn(rows, 96) for rows in range(1, 200, 7)]
    expected = list(map(compiled, inputs))
    with ThreadPoolExecutor(8) as pool:
        assert all(map(torch.equal, pool.map(compiled, inputs * 20), expected * 20))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_native_workers_start_sleep_and_come_back_after_a_fork():
    script = """
        import os, pathlib, time, numpy, torch, stepwell

        def threads():
            return set(pathlib.Path("/proc/self/task").iterdir())

        def asleep(task):
            return (task / "stat").read_text().rpartition(")")[2].split()[0] == "S"

        x = numpy.ones((256, 256), "f")
        f = stepwell.compile(torch.nn.Linear(256, 256), x, threads=3)
        before = threads()
        expected = f(x)
        workers = threads() - before
        assert len(workers) == 2
        while not all(map(asleep, workers)):
            time.sleep(0.01)
        assert (f(x) == expected).all()
        if os.fork() == 0:
            os._exit(0 if (f(x) == expected).all() and len(threads()) == 3 else 1)
        assert os.wait()[1] == 0
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True, timeout=300)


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
def test_cgroup_quotas(groups, files, quotas, tmp_path):
    files = {"proc/self/cgroup": groups} | {
        f"sys/fs/cgroup/{name}": text for name, text in files.items()
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cgroup_quotas(tmp_path) == quotas
