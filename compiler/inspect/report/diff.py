"""The difference between two stages, as a person would see it."""

import re
from collections.abc import Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import pairwise
from typing import NamedTuple

# One more op renumbers all the values after it, which is no change.
_NUMBERING = re.compile(r"(%[A-Za-z_][\w.]*?)_\d+\b|(%)\d+\b")
_STARTS_AN_OP = re.compile(r" {0,4}[^ }]")
# difflib is quadratic. Above this many pairs of lines, it may ignore those that are frequent.
_MOST_PAIRS = 1_000_000


class Hunk(NamedTuple):
    old_start: int
    old_end: int
    new_start: int
    new_end: int


def hunks(
    old: Sequence[str], new: Sequence[str], old_sources: Sequence[int], new_sources: Sequence[int]
) -> list[Hunk]:
    """The ranges of lines that differ between two listings.

    Whole ops are matched first, and by their sources too, so that equal layers are not mixed.
    """
    old, new = ([_NUMBERING.sub(r"\1\2", line) for line in lines] for lines in (old, new))
    (old_starts, old_ops), (new_starts, new_ops) = _ops(old, old_sources), _ops(new, new_sources)
    found: list[Hunk] = []
    for a, a_end, b, b_end in _changes(old_ops, new_ops):
        a, a_end, b, b_end = old_starts[a], old_starts[a_end], new_starts[b], new_starts[b_end]
        for i, i_end, j, j_end in _changes(old[a:a_end], new[b:b_end]):
            found.append(Hunk(a + i, a + i_end, b + j, b + j_end))
    return found


def _ops(lines: Sequence[str], sources: Sequence[int]) -> tuple[list[int], list[Hashable]]:
    starts = [*(n for n, line in enumerate(lines) if _STARTS_AN_OP.match(line)), len(lines)]
    return starts, [(sources[a], *lines[a:b]) for a, b in pairwise(starts)]


def _changes(old: Sequence[Hashable], new: Sequence[Hashable]) -> Iterator[Hunk]:
    matcher = SequenceMatcher(None, old, new, autojunk=len(old) * len(new) > _MOST_PAIRS)
    return (Hunk(*ends) for tag, *ends in matcher.get_opcodes() if tag != "equal")
