"""Writes a file that a user asked for, whole or not at all."""

import os
import uuid
from pathlib import Path

from ...errors import Error


def check_writable(path: object) -> Path:
    """To be called before the work that the file takes."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f"Expected the path of the file to write, but got a {type(path).__name__}.")
    if (file := Path(path)).is_dir():
        raise Error(f"Cannot write {file}: it is a folder. Give the name of a file.")
    if not file.parent.is_dir():
        raise Error(f"Cannot write {file}: there is no folder {file.parent}.")
    return file


def save_text(path: str | os.PathLike[str], text: str) -> None:
    file = check_writable(path)
    try:
        if file.exists() and not file.is_file():  # such as /dev/stdout, which must not be replaced
            file.write_text(text, encoding="utf-8")
            return
        file = file.resolve()
        draft = file.with_name(f".{uuid.uuid4().hex}.part")
        try:
            draft.write_text(text, encoding="utf-8")
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror}.") from error
