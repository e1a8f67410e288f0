"""The examples in CONTRIBUTING.md work as they are written."""

import re
from pathlib import Path

import pytest
import torch
from support import check

from stepwell.compiler.rewrites import remove_aliases
from stepwell.dialects import aten
from stepwell.lowering.to_kernel.operators import elementwise, views
from stepwell.lowering.to_loops.schedules import rows
from stepwell.passes import register_schedule


@pytest.mark.usefixtures("own_registries")
def test_the_examples():
    page = (Path(__file__).parents[1] / "CONTRIBUTING.md").read_text()
    names = vars(rows) | vars(aten) | vars(remove_aliases) | vars(elementwise) | vars(views)
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, names)
    compiled = check(
        lambda x: (x.flip(0, -1).atanh(), x.exp().log().exp(), x.log().exp()),
        torch.rand(3, 11) - 0.5,
        passes=[names["CancelLogs"]()],
    )
    assert [r.applied for r in compiled.remarks if r.stage == "cancel-logs"] == [True, False]

    register_schedule(names["Fill"])
    assert (
        "schedule fill("
        in check(lambda x: torch.arange(1001) * 2, torch.ones(1)).stages["plan-memory"]
    )
