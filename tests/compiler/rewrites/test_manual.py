"""In docs/rewrites.md, each pass turns the IR of its first block into that of its second."""

import re
import textwrap
from pathlib import Path

import pytest
from support import opt

from stepwell.compiler import rewrites

PAGE = (Path(__file__).parents[3] / "docs/rewrites.md").read_text()
SECTIONS = dict(re.findall(r"^## `(\S+)`\n(.*?)(?=^## |\Z)", PAGE, re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("name", SECTIONS)
def test_before_and_after(name):
    before, after = re.findall(r"```mlir\n(.*?)```", SECTIONS[name], re.DOTALL)
    ir, *remarks = opt("-p", name, "--remarks", stdin=before).output.split("// remark: ")
    assert textwrap.dedent("".join(ir.splitlines(keepends=True)[1:-1])) == after
    assert any(f"{name} applied" in remark for remark in remarks)


def test_every_rewrite_has_a_section():
    files = Path(rewrites.__file__).parent.glob("*.py")
    assert {file.stem.replace("_", "-") for file in files} - {"--init--", "base"} == set(SECTIONS)
