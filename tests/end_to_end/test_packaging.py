"""Installs the package outside the checkout, and compiles a model there."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCRIPT = """
import sys, torch, stepwell
model, x = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU()), torch.randn(64, 256)
f = stepwell.compile(model, x, threads=2)
torch.testing.assert_close(f(x), model(x))
f.report("report.html")
import stepwell.passes, stepwell.compiler.commands.opt
ours = [module for name, module in sys.modules.items() if name.startswith("stepwell")]
assert all(module.__file__.startswith(sys.argv[1]) for module in ours)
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


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_compiles_and_runs_a_model(source, repository, tmp_path):
    pip, site = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "site"
    requirement = f"git+{repository.as_uri()}"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, repository)
        (requirement,) = tmp_path.glob("stepwell-*.whl")
    run(*pip, "install", "--no-deps", "--target", site, requirement)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "stepwell"}
    assert {path.name for path in (site / "bin").iterdir()} == {"stepwell", "stepwell-opt"}
    run(
        sys.executable, "-c", SCRIPT, site, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}
    )
