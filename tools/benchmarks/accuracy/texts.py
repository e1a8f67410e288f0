"""The text that is scored: the first three chapters of "Alice's Adventures in Wonderland"."""

import re
from pathlib import Path

_FILE = Path(__file__).parents[3] / "tests" / "end_to_end" / "alice.txt"


def paragraphs() -> list[str]:
    _credit, *found = (" ".join(part.split()) for part in _FILE.read_text().split("\n\n"))
    return found


def sentences() -> list[str]:
    return [x for paragraph in paragraphs() for x in re.split(r"(?<=[.!?]) ", paragraph)]
