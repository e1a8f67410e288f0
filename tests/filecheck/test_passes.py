"""IR in, IR out. A file has its command on a `// RUN:` line, and `// -----` parts its cases."""

import re
from functools import cache
from pathlib import Path

import pytest
from filecheck.main import main as filecheck
from support import opt, run_command

from stepwell.compiler.pipeline import PIPELINE
from stepwell.lowering.to_loops.schedules.registry import SCHEDULES

HERE = Path(__file__).parent
FILES = sorted(HERE.rglob("*.mlir"))
CASES = {
    f"{file.stem}-{number}": (file, number, case)
    for file in FILES
    for number, case in enumerate(file.read_text().split("// -----"))
}


@cache
def outputs_of(file):
    arguments = re.search(r"// RUN: stepwell-opt (.*)", file.read_text())[1].split()
    run = opt(*(file if argument == "%s" else argument for argument in arguments))
    assert run.status == 0, run.errors
    return run.output.split("// -----")


@pytest.mark.parametrize("name", CASES)
def test_file_check(name, tmp_path):
    file, number, case = CASES[name]
    output = outputs_of(file)[number]
    (checks := tmp_path / "checks").write_text(case)
    run = run_command(filecheck, "filecheck", checks, stdin=output)
    assert run.status == 0, run.errors + run.output + output


def test_every_pass_has_a_file():
    assert {file.stem for file in HERE.glob("*.mlir")} == {step.name for step in PIPELINE}


def test_every_schedule_has_a_file_and_is_selected():
    texts = ((HERE / f"{x}.mlir").read_text() for x in ("select-schedules", "quantise-to-int8"))
    selected = re.findall(r"CHECK: schedule (\w+)", "".join(texts))
    assert {file.stem for file in HERE.glob("schedules/*.mlir")} == set(selected) == set(SCHEDULES)
