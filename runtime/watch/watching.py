"""Notices every change to some memory, whatever has written it.

Where Linux tells which pages were written, only those are read again. All the rest is read on each
check: small spans, the ends of large ones, and memory that other processes can write.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .digests import Digest, Span
from .written_pages import Pages, versions_of

# Reading this much takes about as long as asking Linux.
_LEAST_TRACKED_BYTES = 128 << 10


@dataclass(frozen=True)
class _Mapping:
    start: int
    end: int
    is_shared: bool
    file: str | None


class Watch:
    """Detects changes to spans of memory, which must be mapped at every check. Thread-safe."""

    def __init__(self, spans: Iterable[Span], threads: int) -> None:
        self._tracked: list[Pages] = []
        mappings, rest, files = _mappings(), list[Span](), set[str]()
        for start, end in dict.fromkeys(spans):
            under = [x for x in mappings if x.start < end and start < x.end]
            if end - start < _LEAST_TRACKED_BYTES or not under or any(x.is_shared for x in under):
                rest.append((start, end))
                continue
            self._tracked.append(pages := Pages(start, end))
            rest += (start, pages.start), (pages.end, end)
            files.update(x.file for x in under if x.file)
        self._files = sorted(files)
        self._checked = self._versions()  # first, so that no write falls between the two
        self._digests = [Digest([(x.start, x.end)], threads) for x in self._tracked]
        self._rest = Digest(rest, threads)

    def has_changed(self) -> bool:
        (pages_then, files_then), now = self._checked, self._versions()
        if now != (pages_then, files_then):
            for digest, version, then in zip(self._digests, now[0], pages_then, strict=True):
                if (version, now[1]) != (then, files_then) and digest.has_changed():
                    return True
            self._checked = now
        return self._rest.has_changed()

    def _versions(self) -> tuple[list[int], list[int | None]]:
        """The versions of the tracked pages, and the change times of the files behind them.

        A write to a file shows in a private mapping of it too, and touches no page table.
        """
        return versions_of(self._tracked), list(map(_time_of_change, self._files))


def _time_of_change(file: str) -> int | None:
    try:
        return os.stat(file).st_ctime_ns
    except OSError:
        return None


def _mappings() -> list[_Mapping]:
    try:
        lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    except OSError:
        return []
    return list(map(_mapping, lines))


def _mapping(line: str) -> _Mapping:
    span, permissions, _, _, inode, *name = line.split(maxsplit=5)
    start, end = (int(address, 16) for address in span.split("-"))
    return _Mapping(start, end, "s" in permissions, name[0] if name and inode != "0" else None)
