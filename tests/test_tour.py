"""Each listing in docs/tour.md is in the stage that it is named after."""

import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[1] / "docs/tour.md").read_text()
LISTINGS = dict(re.findall(r"^`([a-z-]+)`\n\n```\w+\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))


@pytest.fixture(scope="module")
def compiled():
    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    return names["f"]


@pytest.mark.parametrize("stage", LISTINGS)
def test_a_listing_is_true(stage, compiled):
    text, position = " ".join(compiled.stages[stage].split()), 0
    for part in LISTINGS[stage].split("..."):
        part = " ".join(part.split())
        assert part in text[position:]
        position = text.index(part, position) + len(part)


def test_every_listing_is_tested_and_every_level_is_shown():
    assert len(LISTINGS) == PAGE.count("```") // 2 - 1
    assert {"import", "plan-memory", "lower-to-loops", "llvm", "asm"} <= set(LISTINGS)


def test_the_counts_in_the_text(compiled):
    assert [remark.applied for remark in compiled.remarks] == [True] * 5
    assert compiled.stages["lower-to-kernels"].count("kernel.map") == 10
