import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_without_the_hub_the_demo_says_so_and_runs_its_own_model(tmp_path):
    offline = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path),
    }
    command = [sys.executable, ROOT / "examples/semantic_search.py"]
    output = subprocess.run(command, env=offline, capture_output=True, text=True, check=True).stdout
    assert "hub cannot be reached" in output
    scores = [float(score) for score in re.findall(r"^ +(-?\d\.\d{3})  ", output, re.MULTILINE)]
    assert len(scores) == 6
    assert scores == sorted(scores, reverse=True)
    differences = re.findall(r"^ +[16] x \d+ +(\S+) +\S+ ms +\S+ ms$", output, re.MULTILINE)
    assert len(differences) == 2
    assert max(map(float, differences)) < 1e-4


def test_the_readme_example_runs():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(code, names)
    assert names["y"].shape == (32, 10)


def test_the_example_shows_all_five_rewrites(capsys):
    runpy.run_path(ROOT / "examples/five_rewrites.py", run_name="__main__")
    output = capsys.readouterr().out
    assert len(set(re.findall(r"five_rewrites.py:\d+: (\S+) applied", output))) == 5
    assert float(output.split()[-1]) < 1e-5
