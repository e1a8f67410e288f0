"""The stages, as data for the page. Most lines recur in many stages, and each is stored once."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ...stages.listing import Listing
from ..record import Record
from .diff import Hunk, hunks
from .sources import SourceTable

# For each language, the line that begins a function, and the one that ends it.
_FUNCTIONS = {
    "loops": (r"  func.func (?:private )?@(\w+)\(", r"  }"),
    "llvm": (r"define .*?@([\w.]+)\(", r"}"),
    "asm": (r"_?([A-Za-z][\w.]*):", r"\.Lfunc_end"),
}
_INSTRUCTIONS = {"llvm": r"^  (?:%\S+ = )?(?:tail )?([a-z]+)\b", "asm": r"^\t([a-z][\w.]*)"}


class Listings:
    def __init__(self, sources: SourceTable) -> None:
        self._sources = sources
        self._lines: dict[str, int] = {}
        self._listings: list[dict[str, Any]] = []
        self._last: tuple[Listing, list[str]] | None = None

    def data(self, record: Record) -> dict[str, Any]:
        stages = []
        for stage in record.stages.values():
            if self._last is None or stage.listing is not self._last[0]:
                self._add(stage.listing, _level_of(stage.name, stage.listing.op_counts))
            facts = {"name": stage.name, "summary": stage.summary, "seconds": stage.seconds}
            stages.append(facts | {"listing": len(self._listings) - 1})
        return {"stages": stages, "listings": self._listings, "lines": list(self._lines)}

    def _add(self, listing: Listing, level: str) -> None:
        lines = listing.text.rstrip("\n").split("\n")
        groups, counts = list(map(self._sources.group, listing.locations)), listing.op_counts
        if level in _INSTRUCTIONS:
            counts = Counter(re.findall(_INSTRUCTIONS[level], listing.text, re.MULTILINE))
        if self._last is None:
            changes = []
        elif groups:
            changes = hunks(self._last[1], lines, self._listings[-1]["groups"], groups)
        else:  # another language
            changes = [Hunk(0, len(self._last[1]), 0, len(lines))]
        self._last = listing, lines
        self._listings.append(
            {
                "level": level,
                "lines": [self._lines.setdefault(x.expandtabs(), len(self._lines)) for x in lines],
                "groups": groups,
                "counts": sorted(counts.items(), key=lambda item: -item[1]),
                "hunks": changes,
                "functions": _functions(lines, level),
            }
        )


def _level_of(stage: str, counts: Mapping[str, int]) -> str:
    if stage in _INSTRUCTIONS:
        return stage
    if "graph.func" not in counts:
        return "loops"
    return "kernel" if "kernel.yield" in counts else "aten"


def _functions(lines: list[str], level: str) -> dict[str, list[int]]:
    """The first and the last line of each function in a listing, by name."""
    if level not in _FUNCTIONS:
        return {}
    (begins, ends), spans, span = map(re.compile, _FUNCTIONS[level]), {}, []
    for n, line in enumerate(lines):
        if match := begins.match(line):
            span = spans[match[1]] = [n, n]
        elif span:
            span[1] = n
            span = [] if ends.match(line) else span
    return spans
