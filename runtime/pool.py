"""Loads the worker threads of pool.ll."""

import ctypes
import os
import platform
import zlib
from pathlib import Path

import llvmlite.binding as llvm

from ..errors import Error
from . import jit
from .forks import LINKING

ENTRIES = "stepwell_enter", "stepwell_parallel", "stepwell_forget_workers"
_loaded: list[llvm.ResourceTracker] = []


def entries(code: bytes, version: int) -> llvm.ResourceTracker:
    """The addresses of `ENTRIES`. No thread starts until a kernel needs it.

    `code` is some version of pool.ll, compiled. If it is this one, that saves 25 ms.
    """
    with LINKING:
        if not _loaded:
            source = source_for(platform.machine().replace("arm64", "aarch64"))
            pool = jit.link(code if version == version_of(source) else source, ENTRIES, {})
            jit.keep_forever(pool)
            forget = ctypes.CFUNCTYPE(None)(pool["stepwell_forget_workers"])
            os.register_at_fork(after_in_child=forget)
            _loaded.append(pool)
        return _loaded[0]


def version_of(source: str) -> int:
    return zlib.crc32(source.encode())


def source_for(architecture: str) -> str:
    names = "pool.ll", f"pool_{architecture}.ll"
    return "".join(Path(__file__).with_name(name).read_text() for name in names)


def check_threads(threads: object, error: type[Error]) -> None:
    if threads is not None and (type(threads) is not int or threads < 1):
        raise error(
            f"threads must be a whole number from 1 up, but is {threads!r}. "
            "Leave it out to use every core that this process may."
        )
