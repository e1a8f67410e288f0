"""A seeded slice of `make conformance`, and the machinery itself."""

import random
import subprocess
import sys
from pathlib import Path

import judge
import pytest
import report
import torch
from samples import DTYPES, ENTRIES
from support import in_sweep

from stepwell.lowering.to_kernel.operators import LOWERINGS

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/operators.md").read_text()


SAMPLE = random.Random(0).sample(report.listed_as_matching(PAGE), 40)


@pytest.mark.parametrize("entry", [*SAMPLE[:8], *map(in_sweep, SAMPLE[8:])])
def test_what_the_page_lists_as_matching_does(entry):
    def worst(most):
        outcomes = (judge.judge(entry, dtype, most, seed=0).outcome for dtype in DTYPES)
        return min(outcomes, key=judge.OUTCOMES.index)

    outcome = next(x for x in map(worst, (3, 12)) if x != "out of scope")
    # Eager's own rounding differs from one CPU to the next.
    assert outcome in ("matching", "rounding")


@pytest.mark.skipif(
    f"torch=={torch.__version__.partition('+')[0]}" not in (ROOT / "constraints.txt").read_text(),
    reason="each release has other entries, and the page is for the pinned one",
)
def test_the_page_lists_every_entry():
    assert [entry for entry in ENTRIES if f"`{entry}`" not in PAGE] == []


@pytest.mark.parametrize(
    ("entry", "outcome"),
    [
        ("linalg.svd", "refused"),
        ("equal", "not exportable"),
        ("randn_like", "out of scope"),
        ("fft.rfft", "out of scope"),
    ],
)
def test_the_other_outcomes(entry, outcome):
    assert judge.judge(entry, "float32", most=2, seed=0).outcome == outcome


@pytest.mark.parametrize(
    ("build", "outcome"),
    [
        (lambda b, input: b.define(lambda *i: input[i] * -1.00001), "wrong"),
        (lambda b, input: 1 / 0, "crash"),
    ],
)
def test_a_fault_is_noticed(build, outcome, monkeypatch):
    monkeypatch.setitem(vars(LOWERINGS["aten.neg"]), "build", build)
    assert judge.judge("neg", "float32", most=2, seed=0).outcome == outcome


@pytest.mark.sweep
def test_a_second_run_goes_on_from_the_first(tmp_path):
    def run(*entries):
        options = "--dtypes", "bool", "--samples", "1", "--workers", "1", "--journals", tmp_path
        command = [sys.executable, ROOT / "tools/conformance/run.py", *entries, *options]
        return subprocess.run(command, capture_output=True, text=True, check=True)

    run("flip")
    (journal,) = tmp_path.iterdir()
    journal.write_text(journal.read_text() + '\n{"entry": "rol')  # as if it had been stopped
    assert "2 of 2" in run("flip", "roll").stdout
    assert journal.read_text().count('"flip"') == 1
