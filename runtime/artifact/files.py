"""Writes a file whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ...errors import Error

DRAFT_SUFFIX = ".stepwell-part"


def check_writable(path: object, error: type[Error] = Error) -> Path:
    """Raise unless `path` can name a file to write. Call it before the work that fills the file."""
    if not isinstance(path, str | os.PathLike):
        raise error(f"Expected the path of the file to write, but got a {type(path).__name__}.")
    if "\0" in str(file := Path(path)):
        raise error(f"Cannot write {str(file)!r}: a path cannot hold a null character.")
    if os.path.isdir(file):
        raise error(f"Cannot write {file}: it is a folder. Give the name of a file.")
    if not os.path.isdir(file.parent):
        raise error(f"Cannot write {file}: there is no folder {file.parent}.")
    return file


@contextmanager
def replacing(
    path: str | os.PathLike[str], error: type[Error] = Error, durable: bool = True
) -> Iterator[BinaryIO]:
    """Yield a stream that atomically replaces `path` once it is complete.

    Whoever has the old file open keeps its contents.
    """
    file = check_writable(path, error)
    try:
        if file.exists() and not file.is_file():  # such as /dev/stdout, which must not be replaced
            with file.open("wb") as stream:
                yield stream
            return
        file = Path(os.path.realpath(file))
        draft = file.with_name(f".{os.urandom(12).hex()}{DRAFT_SUFFIX}")
        try:
            with draft.open("xb") as stream:
                with suppress(FileNotFoundError):
                    draft.chmod(file.stat().st_mode)
                yield stream
                if durable:  # or a power cut could leave the new name without its contents
                    stream.flush()
                    os.fsync(stream.fileno())
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as cause:
        raise error(f"Cannot write {path}: {cause.strerror or cause}.") from cause


def save_text(path: str | os.PathLike[str], text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())
