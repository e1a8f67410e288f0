"""The cache on disk: one file for each entry, within a limit on their total size.

There is no lock. An entry appears whole, by renaming, and whoever has one open can finish reading.
"""

import os
import re
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import CompileError, Error
from ...runtime.artifact import container
from ...runtime.artifact.files import DRAFT_SUFFIX, replacing

_DEFAULT_SIZE = "4G"
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_ENTRY = re.compile(r"[0-9a-f]{64}\.entry")
# A draft this old is from a process that was killed.
_ABANDONED_SECONDS = 3600


@dataclass(frozen=True)
class Folder:
    path: Path
    most_bytes: int

    @staticmethod
    def of_user() -> "Folder | None":
        """The user's cache folder, or None if it is switched off or unusable, which is no error."""
        if not (most_bytes := _limit()):
            return None
        try:
            path = Path(os.environ.get("STEPWELL_CACHE_DIR") or _caches() / "stepwell").expanduser()
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            return Folder(path.absolute(), most_bytes)
        except (OSError, RuntimeError):  # the latter for a user without a home
            return None

    def read(self, key: str) -> tuple[dict[str, Any], dict[str, np.ndarray]] | None:
        """The header and the sections of an entry, or None on a miss.

        The file is copied into memory, so later changes to it cannot affect a function.
        """
        with suppress(OSError, Error):
            # An entry is native code, so one that another user has put there is not run.
            if (file := self._file(key)).lstat().st_uid == os.geteuid():
                header, sections = container.read(container.copied(file), file.name)
                with suppress(OSError):
                    file.touch()
                return (header, sections) if header.get("key") == key else None
        return None

    def write(self, key: str, header: Mapping[str, Any], sections: Mapping[str, Any]) -> None:
        if (size := sum(map(len, sections.values()))) > self.most_bytes:
            return
        with suppress(OSError, Error):
            self._shrink_to(self.most_bytes - size)
            with replacing(self._file(key), durable=False) as file:
                os.fchmod(file.fileno(), 0o600)
                container.write(file, {**header, "key": key}, sections)
            self._shrink_to(self.most_bytes)  # others may have written meanwhile

    def _file(self, key: str) -> Path:
        return self.path / f"{key}.entry"

    def _shrink_to(self, most_bytes: int) -> None:
        """Evicts the least recently used entries. Files that are not the cache's are left alone."""
        entries: list[tuple[float, int, Path]] = []
        for file in self.path.iterdir():
            with suppress(OSError):
                facts = file.lstat()
                if _ENTRY.fullmatch(file.name):
                    entries.append((facts.st_mtime, facts.st_size, file))
                elif (
                    file.suffix == DRAFT_SUFFIX
                    and time.time() - facts.st_mtime > _ABANDONED_SECONDS
                ):
                    file.unlink()
        for _, size, file in sorted(entries, reverse=True):
            if (most_bytes := most_bytes - size) < 0:
                with suppress(OSError):
                    file.unlink()


def _caches() -> Path:
    if os.path.isabs(chosen := os.environ.get("XDG_CACHE_HOME", "")):
        return Path(chosen)
    return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")


def _limit() -> int:
    text = os.environ.get("STEPWELL_CACHE_SIZE") or _DEFAULT_SIZE
    if not (match := re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?([KMGT]?)B?", text.strip().upper())):
        raise CompileError(
            f"STEPWELL_CACHE_SIZE is {text!r}, which is no size.\n"
            "Set it to one like 500M or 10G, or to 0 for no cache."
        )
    return int(float(match[1]) * _UNITS[match[2]])
