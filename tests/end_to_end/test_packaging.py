"""Installs the package outside the checkout, and compiles a model there."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import llvmlite
import numpy
import pytest
from support import in_sweep

ROOT = Path(__file__).parents[2]
SCRIPT = """
import sys, torch
if sys.argv[2] == "wheel":
    assert "stepwell" not in sys.modules
    tanh = torch.compile(torch.tanh, backend="stepwell")
    torch.testing.assert_close(tanh(torch.ones(3)), torch.ones(3).tanh())
import numpy, stepwell
model, x = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU()), torch.randn(64, 256)
f = stepwell.compile(model, x, threads=2)
torch.testing.assert_close(f(x), model(x))
f.report("report.html")
f.export_c("c")
f.save("model.stepwell")
numpy.save("x.npy", x), numpy.save("y.npy", f(x))
import stepwell.passes, stepwell.compiler.cli.opt
ours = [module for name, module in sys.modules.items() if name.startswith("stepwell")]
assert all(module.__file__.startswith(sys.argv[1]) for module in ours)
"""

WITHOUT_TORCH = """
import importlib.util, numpy, stepwell
assert not importlib.util.find_spec("torch") and not importlib.util.find_spec("xdsl")
assert numpy.array_equal(stepwell.load("model.stepwell")(numpy.load("x.npy")), numpy.load("y.npy"))
try:
    stepwell.compile(abs)
except stepwell.CompileError as error:
    print(error)
"""
TYPED = """
from stepwell import compile, load
reveal_type(compile(abs).stages["import"])
load("model.stepwell", threads="two")
"""


def run(*command, **options):
    subprocess.run(command, check=True, **options)


@pytest.fixture
def repository(tmp_path):
    """The working tree as a fresh repository, so that a build leaves nothing in the checkout."""
    copy = tmp_path / "source"
    shutil.copytree(
        ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build")
    )
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    run(*git, "init", "--quiet")
    run(*git, "add", ".")
    run(*git, "commit", "--quiet", "--no-gpg-sign", "--message", "Snapshot")
    return copy


@pytest.mark.parametrize("source", ["wheel", in_sweep("git")])
def test_an_installed_copy_compiles_and_runs_a_model(source, repository, tmp_path):
    pip, site = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "site"
    requirement = f"git+{repository.as_uri()}"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, repository)
        (requirement,) = tmp_path.glob("stepwell-*.whl")
    run(*pip, "install", "--no-deps", "--target", site, requirement)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "stepwell"}
    assert {path.name for path in (site / "bin").iterdir()} == {"stepwell", "stepwell-opt"}
    installed = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    run(sys.executable, "-c", SCRIPT, site, source, **installed)
    if source == "wheel":
        check_without_torch(site, installed)
        check_types(site, tmp_path)


def check_without_torch(site, installed):
    """With -S, Python has only what is linked in here."""
    for library in (numpy, llvmlite):
        for part in Path(library.__file__).parents[1].glob(f"{library.__name__}*"):
            (site / part.name).symlink_to(part)

    def python(*arguments):
        command = [sys.executable, "-S", *arguments]
        return subprocess.run(command, capture_output=True, text=True, **installed)

    assert python("-c", WITHOUT_TORCH).stdout.startswith("Compiling needs torch and xdsl")
    command = site / "bin/stepwell"
    assert python(command, "run", "model.stepwell", "x.npy", "-o", "z.npy").returncode == 0
    assert numpy.array_equal(*(numpy.load(installed["cwd"] / x) for x in ("y.npy", "z.npy")))
    assert "median" in python(command, "bench", "model.stepwell", "--seconds", "0").stdout
    assert "Compiling needs torch" in python(command, "compile", "model.pt2").stderr


def check_types(site, folder):
    assert (site / "stepwell/py.typed").is_file()
    (folder / "typed.py").write_text(TYPED)
    (folder / "pyrightconfig.json").write_text('{"extraPaths": ["site"]}')
    command = [sys.executable, "-m", "pyright", "typed.py"]
    output = subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout
    assert '["import"]" is "str"' in output
    assert 'to parameter "threads"' in output
    assert "1 error," in output
