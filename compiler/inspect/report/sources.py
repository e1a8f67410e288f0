"""Numbers the sources that the page refers to, and reads their lines of Python."""

import linecache
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from xdsl.dialects.builtin import LocationAttr

from ....dialects.source import Source, sources_in
from ..kernels import operator_of

LINES_OF_CONTEXT = 2


class SourceTable:
    def __init__(self) -> None:
        self._sources: dict[Source, int] = {}
        self._groups: dict[tuple[int, ...], int] = {}
        self._known: dict[int, tuple[LocationAttr, int]] = {}

    def number(self, source: Source) -> int:
        return self._sources.setdefault(source, len(self._sources))

    def group(self, location: LocationAttr) -> int:
        """The number of the list of sources in a location. Most lines share theirs with others."""
        if id(location) not in self._known:  # hashing a location would be most of the work
            group = tuple(map(self.number, sources_in(location)))
            self._known[id(location)] = location, self._groups.setdefault(group, len(self._groups))
        return self._known[id(location)][1]

    def data(self) -> dict[str, Any]:
        files = list(dict.fromkeys(source.file for source in self._sources))
        return {
            "files": [{"name": _name_of(x, files), "lines": self._lines(x)} for x in files],
            "sources": [
                {
                    "file": files.index(source.file),
                    "line": source.line,
                    "module": source.module,
                    "operator": operator_of(source),
                }
                for source in self._sources
            ],
            "groups": list(self._groups),
        }

    def _lines(self, file: str) -> list[tuple[int, str]]:
        """A file's used lines, with context. A used line is listed even if the file is missing."""
        used = {source.line for source in self._sources if source.file == file}
        near = {n + step for n in used for step in range(-LINES_OF_CONTEXT, LINES_OF_CONTEXT + 1)}
        linecache.checkcache(file)
        texts = ((n, linecache.getline(file, n)) for n in sorted(near))
        return [(n, text.rstrip()) for n, text in texts if text or n in used]


def _name_of(file: str, files: Sequence[str]) -> str:
    """A file's name, with no more of its folders than it takes to tell it from the other files."""
    parts, others = PurePath(file).parts, [PurePath(x).parts for x in files if x != file]
    ends = (parts[-n:] for n in range(1, len(parts) + 1))
    distinct = (end for end in ends if all(other[-len(end) :] != end for other in others))
    return PurePath(*next(distinct, parts)).as_posix() if file else "<unknown>"
