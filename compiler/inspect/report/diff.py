"""The difference between two stages, as a person would see it.

One more op renumbers all the values after it, which is no change. So lines are first matched
without their numbers. A matched line has still changed if one of its operands is another value.
"""

import re
from collections.abc import Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import pairwise
from typing import NamedTuple, TypeAlias

_NUMBERING = re.compile(r"(%[A-Za-z_][\w.]*?)_\d+\b|(%)\d+\b")
# A value is defined as a result, an axis, or an argument with a type.
_VALUE = re.compile(r"(%[\w.]+)(?=((?:, %[\w.]+)* = | < |: )?)")
_STARTS_AN_OP = re.compile(r" {0,4}[^ }]")
# difflib is quadratic. Above this many pairs of lines, it may ignore those that are frequent.
_MOST_PAIRS = 1_000_000

_Definition: TypeAlias = tuple[int, int]
"""The line that defines a value, and the value's place among those of that line."""


class Hunk(NamedTuple):
    old_start: int
    old_end: int
    new_start: int
    new_end: int


def hunks(
    old: Sequence[str], new: Sequence[str], old_sources: Sequence[int], new_sources: Sequence[int]
) -> list[Hunk]:
    """The ranges of lines that differ between two listings."""
    matches = dict(_matches(old, new, old_sources, new_sources))
    old_values, new_values, matched = _values(old), _values(new), set(matches.values())

    def is_same(before: _Definition, after: _Definition) -> bool:
        """An op that was replaced under its name counts as the same value to its users."""
        if before[0] not in matches:
            return after[0] not in matched
        return (matches[before[0]], before[1]) == after

    same = ((a, b) for a, b in matches.items() if all(map(is_same, old_values[a], new_values[b])))
    gaps = pairwise([(-1, -1), *same, (len(old), len(new))])
    found = (Hunk(a + 1, a_end, b + 1, b_end) for (a, b), (a_end, b_end) in gaps)
    return [x for x in found if x.old_start < x.old_end or x.new_start < x.new_end]


def _matches(
    old: Sequence[str], new: Sequence[str], old_sources: Sequence[int], new_sources: Sequence[int]
) -> Iterator[tuple[int, int]]:
    """The pairs of lines that are equal but for numbering.

    Whole ops are matched first, and by their sources too, so that equal layers are not mixed.
    """
    old, new = ([_NUMBERING.sub(r"\1\2", line) for line in lines] for lines in (old, new))
    (old_starts, old_ops), (new_starts, new_ops) = _ops(old, old_sources), _ops(new, new_sources)
    for tag, first, end, new_first, new_end in _matcher(old_ops, new_ops).get_opcodes():
        a, a_end = old_starts[first], old_starts[end]
        b, b_end = new_starts[new_first], new_starts[new_end]
        if tag == "equal":
            yield from zip(range(a, a_end), range(b, b_end), strict=True)
            continue
        for i, j, length in _matcher(old[a:a_end], new[b:b_end]).get_matching_blocks():
            yield from ((a + i + n, b + j + n) for n in range(length))


def _ops(lines: Sequence[str], sources: Sequence[int]) -> tuple[list[int], list[Hashable]]:
    starts = [*(n for n, line in enumerate(lines) if _STARTS_AN_OP.match(line)), len(lines)]
    return starts, [(sources[a], *lines[a:b]) for a, b in pairwise(starts)]


def _matcher(old: Sequence[Hashable], new: Sequence[Hashable]) -> SequenceMatcher[Hashable]:
    return SequenceMatcher(None, old, new, autojunk=len(old) * len(new) > _MOST_PAIRS)


def _values(lines: Sequence[str]) -> list[list[_Definition]]:
    """For each line, the definition of each value that it names."""
    latest, found = dict[str, _Definition](), list[list[_Definition]]()
    for n, line in enumerate(lines):
        values = _VALUE.findall(line)
        latest |= {name: (n, place) for place, (name, defines) in enumerate(values) if defines}
        found.append([latest.get(name, (-1, 0)) for name, _ in values])
    return found
