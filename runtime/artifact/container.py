"""The frame of a `.stepwell` file: a prefix, a header in JSON, and sections of bytes.

docs/format.md describes it.
"""

import json
import mmap
import os
import stat
import struct
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Any, BinaryIO

import numpy as np

from ...abi import CACHE_LINE
from ...errors import ArtifactError
from ..memory import HUGE_PAGE, PAGE, allocate, require_room
from ..threads.chunks import map_chunks
from .checksum import crc32
from .migrations import upgraded

MAGIC, VERSION = b"STEPWELL", 2
# The magic, the version, the header's length, the file's length and the header's checksum.
# The prefix is these and their own checksum, in every version.
_FIELDS, _CHECKSUM = struct.Struct("<8sIIQI"), struct.Struct("<I")
_PREFIX_BYTES = _FIELDS.size + _CHECKSUM.size
MOST_HEADER_BYTES = 16 << 20
_REMEDY = "Copy the file again, or compile and save the model again."


@dataclass(frozen=True)
class _Section:
    name: str
    bytes: int
    alignment: int
    crc32: int

    def start_after(self, end: int) -> int:
        return end + -end % self.alignment


@dataclass(frozen=True)
class Placement:
    """Where everything is in a file, for a reader that has no JSON."""

    prefix: bytes
    """The file's prefix. Its checksums cover all the rest, so it identifies the file."""
    file_bytes: int
    starts: Mapping[str, int]
    checksums: Mapping[str, int]


def write(file: BinaryIO, header: Mapping[str, Any], contents: Mapping[str, Any]) -> Placement:
    """Write the prefix, the header and the sections, each of which is bytes or a byte array."""
    sections = [
        _Section(name, len(data), _alignment(len(data)), crc32(data))
        for name, data in contents.items()
    ]
    text = json.dumps({**header, "sections": list(map(asdict, sections))}, allow_nan=False).encode()
    if len(text) > MOST_HEADER_BYTES:
        raise ArtifactError(
            f"The header would have {len(text):,} bytes, and the limit is {MOST_HEADER_BYTES:,}.\n"
            "Keep long strings and lists out of the model's arguments and results."
        )
    end, starts, gaps = _PREFIX_BYTES + len(text), {}, []
    for section in sections:
        start = starts[section.name] = section.start_after(end)
        gaps.append(start - end)
        end = start + section.bytes
    fields = _FIELDS.pack(MAGIC, VERSION, len(text), end, crc32(text))
    prefix = fields + _CHECKSUM.pack(crc32(fields))
    file.write(prefix + text)
    for gap, data in zip(gaps, contents.values(), strict=True):
        file.write(bytes(gap))
        file.write(data)
    return Placement(prefix, end, starts, {section.name: section.crc32 for section in sections})


def _alignment(size: int) -> int:
    """A section's alignment. A large one can be mapped with huge pages only if it starts on one."""
    return HUGE_PAGE if size >= 8 * HUGE_PAGE else PAGE if size >= PAGE else CACHE_LINE


def copied(path: str | os.PathLike[str]) -> np.ndarray:
    """Read a file into this process's own memory, which later writes to the file do not change."""
    with _opened(path) as (descriptor, size):
        prefix = os.pread(descriptor, _PREFIX_BYTES, 0)
        _check_prefix(prefix, size, str(path))  # before a foreign file takes any memory
        try:
            require_room(size)
            data = allocate(size)
        except MemoryError as error:
            raise ArtifactError(
                f"There is not enough memory to read {path}: {error}.\n"
                "Give the process more memory, or load the file with mmap=True."
            ) from None
        is_whole = all(map_chunks(lambda x: _fill(data[x], descriptor, x.start), size))
        if not is_whole or os.pread(descriptor, _PREFIX_BYTES, 0) != prefix:
            raise ArtifactError(
                f"{path} was overwritten while it was read.\nLoad it when it is complete."
            )
    data.flags.writeable = False
    return data


def _fill(target: np.ndarray, descriptor: int, offset: int) -> bool:
    """Read into `target`, and return whether the file had enough bytes. A read gives up to 2 GB."""
    while len(target) and (count := os.preadv(descriptor, [target.data], offset)):
        target, offset = target[count:], offset + count
    return not len(target)


def mapped(path: str | os.PathLike[str]) -> np.ndarray:
    """Memory-map a file. All processes share the bytes, and a write to the file changes them."""
    with _opened(path) as (descriptor, size):
        if not size:
            return np.empty(0, np.uint8)
        pages = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[tuple[int, int]]:
    """Open a regular file, and yield its descriptor and its length."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would wait for a writer
            raise ArtifactError(f"{path} is not a file. Give the path of a .stepwell file.")
        with open(path, "rb") as file:
            yield file.fileno(), os.fstat(file.fileno()).st_size
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", error)
        raise ArtifactError(f"Cannot read {path}: {why}.") from error


def read(
    data: np.ndarray, name: str, unchecked: Container[str] = ()
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Parse and verify a file's bytes. Returns the header, and a view of each section."""
    text, contents = _header_of(data, name), {}
    with understanding(name):
        header, end = json.loads(text), _PREFIX_BYTES + len(text)
        for section in (_Section(**fields) for fields in header.pop("sections")):
            start = section.start_after(end)
            if data[end:start].any():
                raise damaged(name, f"the padding before its {section.name} is not empty")
            contents[section.name] = view = data[start : (end := start + section.bytes)]
            if section.name not in unchecked and crc32(view) != section.crc32:
                raise damaged(name, f"the checksum of its {section.name} is wrong")
        if end != len(data):
            raise damaged(name, "its sections do not fill it")
        return upgraded(header, _FIELDS.unpack_from(data[:_PREFIX_BYTES].tobytes())[1]), contents


def _header_of(data: np.ndarray, name: str) -> bytes:
    _check_prefix(prefix := data[:_PREFIX_BYTES].tobytes(), len(data), name)
    _, _, header_bytes, _, checksum = _FIELDS.unpack_from(prefix)
    text = data[_PREFIX_BYTES : _PREFIX_BYTES + header_bytes].tobytes()
    if crc32(text) != checksum:
        raise damaged(name, "the checksum of its header is wrong")
    return text


def _check_prefix(prefix: bytes, size: int, name: str) -> None:
    if not MAGIC.startswith(prefix[: len(MAGIC)]):
        raise ArtifactError(
            f"{name} is not a Stepwell file.\nWrite one with `stepwell compile` or `f.save`."
        )
    if len(prefix) < _PREFIX_BYTES:
        raise ArtifactError(f"{name} is truncated: it has only {len(prefix)} bytes.\n{_REMEDY}")
    _, version, header_bytes, file_bytes, _ = _FIELDS.unpack_from(prefix)
    is_intact = prefix[_FIELDS.size :] == _CHECKSUM.pack(crc32(prefix[: _FIELDS.size]))
    if version > VERSION:
        raise ArtifactError(
            f"{name} is from a newer Stepwell{'' if is_intact else ', or is damaged'}: "
            f"it has format version {version}, and this one reads up to {VERSION}.\n"
            "Upgrade Stepwell, or save the model again with this version."
        )
    if not is_intact or version < 1:
        raise damaged(name, "the checksum of its first bytes is wrong")
    if size < file_bytes:
        raise ArtifactError(
            f"{name} is truncated: it has {size:,} of its {file_bytes:,} bytes.\n{_REMEDY}"
        )
    if size > file_bytes:
        raise damaged(name, f"{size - file_bytes:,} byte(s) follow its end")
    if header_bytes > MOST_HEADER_BYTES:
        limit = f"the limit is {MOST_HEADER_BYTES:,}"
        raise damaged(name, f"its header has {header_bytes:,} bytes, and {limit}")


def damaged(name: str, how: str) -> ArtifactError:
    return ArtifactError(f"{name} is damaged: {how}.\n{_REMEDY}")


@contextmanager
def understanding(name: str) -> Iterator[None]:
    """Report parsing errors as a malformed header, which can still have a valid checksum."""
    try:
        yield
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise damaged(name, "its header is malformed") from error
