"""The user's names for the parts of a model, and which of those parts `keep_float` has named.

A weight is known by its key, which begins with the name of the tensor that it was made from, as in
`fc.weight.T` or `fc.folded_weight`. The location of the op that reads it adds the submodules that
were folded or merged into it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property

from xdsl.ir import Operation

from ..dialects.source import Source, sources_in
from ..errors import CompileError


@dataclass(frozen=True)
class Layers:
    parts: Sequence[Sequence[str]] = ()
    """The names of each submodule and each tensor. A tied tensor has several."""
    kept: Mapping[str, str] = field(default_factory=dict)
    """Maps the name of each part that stays in float to the pattern that says so."""
    wrapper: str = ""
    """The start of each path in the graph, if Stepwell has put a module around the user's."""
    root: str = ""
    """The start of each of the user's names, if only a submodule is compiled."""

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(name for part in self.parts for name in part if name)

    def keeping(self, patterns: Iterable[str]) -> Layers:
        """Keeps the parts that match a pattern, all that is inside them, and all that is tied."""
        kept: dict[str, str] = {}
        for pattern in patterns:
            if not (matches := {x for x in self.names if x == pattern or fnmatchcase(x, pattern)}):
                raise CompileError(self._why_no_match(pattern))
            named = (x for x in self.parts if any(matches.intersection(paths_to(y)) for y in x))
            kept = {name: pattern for part in named for name in part} | kept
        return replace(self, kept=kept)

    def keeper(self, reader: Operation, weight: str) -> str | None:
        """The pattern that keeps `weight` in float, or None."""
        names = [*self.names_of(reader, weight), self._users(Source.of(reader).module)]
        candidates = (x for name in names for x in (name, f"{name}.weight"))
        return next((self.kept[x] for x in candidates if x in self.kept), None)

    def names_of(self, reader: Operation, weight: str) -> list[str]:
        """The names of the layers that `weight` is made from. Any of them keeps it in float."""
        modules = [self._users(source.module) for source in sources_in(reader.location)]
        tensor = [x for x in paths_to(self._users(weight)) if x in self.names][-1:]
        names = [x.removesuffix(".weight") for x in tensor or modules[:1] if x in self.names]
        return list(dict.fromkeys(names + [x for x in modules if f"{x}.weight" in self.names]))

    def _users(self, path: str) -> str:
        """The user's name for a path in the graph."""
        return f"{self.root}{f'{path}.'.removeprefix(self.wrapper)}".removesuffix(".")

    def _why_no_match(self, pattern: str) -> str:
        names, stem = sorted(self.names), pattern.removesuffix(".*")
        close = [x for x in names if fnmatchcase(x, f"*.{stem}")][:3]
        close = close or get_close_matches(stem, names) or [x for x in names if "." not in x][:8]
        hint = f", such as {', '.join(map(repr, close))}" if close else ""
        return (
            f"keep_float has {pattern!r}, which matches no submodule or weight of the model.\n"
            f"Give whole names, as named_modules() has them{hint}. A * stands for any text."
        )


def paths_to(name: str) -> Iterator[str]:
    """`a`, `a.b` and `a.b.c` for `a.b.c`."""
    steps = name.split(".")
    return (".".join(steps[: n + 1]) for n in range(len(steps)))
