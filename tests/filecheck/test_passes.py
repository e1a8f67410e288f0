"""IR in, IR out. A file names its passes on a `// PASSES:` line, and `// -----` parts its cases.

Remarks follow the IR.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import run_passes

from stepwell.compiler.pipeline import PIPELINE

FILES = sorted(Path(__file__).parent.glob("*.mlir"))
CASES = {
    f"{file.stem}-{number}": (re.search(r"// PASSES: (.*)", file.read_text())[1].split(), case)
    for file in FILES
    for number, case in enumerate(file.read_text().split("// -----"))
}


@pytest.mark.parametrize("name", CASES)
def test_file_check(name, tmp_path):
    passes, case = CASES[name]
    ir, remarks = run_passes(passes, case)
    output = ir + "".join(f"remark: {remark}\n" for remark in remarks)
    (checks := tmp_path / "checks").write_text(case)
    command = [sys.executable, "-m", "filecheck", checks]
    result = subprocess.run(command, input=output, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr + result.stdout + output


def test_every_pass_has_a_file():
    assert {file.stem for file in FILES} == {step.run.name for step in PIPELINE}
