import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch
from support import Model, randomised
from torch import nn

import stepwell

PRELUDE = """
import os, pathlib, sys, threading, time
import numpy as np
import stepwell

x, expected = np.load("x.npy"), np.load("expected.npy")

def is_right(f):
    return np.array_equal(f(x), expected)

def tasks():
    return set(pathlib.Path("/proc/self/task").iterdir())

def status(key):
    return int(pathlib.Path("/proc/self/status").read_text().split(key + ":")[1].split()[0])

def for_ever(work):
    def loop():
        while True:
            work()
    threading.Thread(target=loop, daemon=True).start()

def in_a_child(check):
    if (child := os.fork()) == 0:
        try:
            import signal
            signal.alarm(60)
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
"""


@pytest.fixture(scope="session")
def layers():
    torch.manual_seed(0)
    parts = nn.Linear(96, 200), nn.GELU(), nn.LayerNorm(200), nn.Linear(200, 64)
    return randomised(nn.Sequential(*parts))


@pytest.fixture(scope="session")
def server(layers, tmp_path_factory):
    """Runs a script in a process of its own, beside `layers.stepwell` and `counter.stepwell`."""
    if sys.platform != "linux":
        pytest.skip("the scripts read /proc")
    folder, x = tmp_path_factory.mktemp("server"), torch.randn(333, 96)
    compiled = stepwell.compile(layers, x, dynamic_shapes=[{0: "rows"}])
    torch.testing.assert_close(compiled(x), layers(x))
    compiled.save(folder / "layers.stepwell")
    np.save(folder / "x.npy", x.numpy())
    np.save(folder / "expected.npy", compiled(x.numpy()))
    counter = Model(lambda m, x: m.calls.add_(1).aminmax(), calls=torch.zeros(500_000))
    stepwell.compile(counter, x).save(folder / "counter.stepwell")

    def run(script, **functions):
        for name, function in functions.items():
            function.save(folder / f"{name}.stepwell")
        # From 3.12 on, Python warns of each fork in a process that has threads.
        command = [sys.executable, "-Wignore:This process", "-c", PRELUDE + textwrap.dedent(script)]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run
