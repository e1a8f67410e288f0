"""IR in, IR out. A file names its passes on a `// PASSES:` line, and `// -----` parts its cases.

Weights get seeded numbers. Remarks follow the IR, and the schedules target x86-64-v3.
"""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import parse

from stepwell.compiler.pipeline import PIPELINE
from stepwell.compiler.stages import print_module
from stepwell.dialects.graph import WeightOp
from stepwell.lowering.compilation import Compilation
from stepwell.lowering.target import named

FILES = sorted(Path(__file__).parent.glob("*.mlir"))
PASSES = {step.run.name: step.run for step in PIPELINE}
CASES = {
    f"{file.stem}-{number}": (re.search(r"// PASSES: (.*)", file.read_text())[1].split(), case)
    for file in FILES
    for number, case in enumerate(file.read_text().split("// -----"))
}


def run_passes(names, text):
    compilation = Compilation(target=named("x86-64-v3"))
    module = parse(text, compilation)
    for op in module.walk():
        if isinstance(op, WeightOp):
            shape = [extent.constant for extent in op.result.type.shape]
            numbers = np.random.default_rng(0).uniform(0.5, 2, shape)
            compilation.weights[op.key.data] = numbers.astype(op.result.type.dtype.numpy)
    for name in names:
        PASSES[name].apply(compilation, module)
        module.verify()
    return print_module(module) + "".join(f"remark: {remark}\n" for remark in compilation.remarks)


@pytest.mark.parametrize("name", CASES)
def test_file_check(name, tmp_path):
    passes, case = CASES[name]
    output = run_passes(passes, case)
    (checks := tmp_path / "checks").write_text(case)
    command = [sys.executable, "-m", "filecheck", checks]
    result = subprocess.run(command, input=output, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr + result.stdout + output


def test_every_pass_has_a_file():
    assert {file.stem for file in FILES} == set(PASSES)
