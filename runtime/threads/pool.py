"""Loads the worker threads of pool.ll."""

import ctypes
import os
import platform
import zlib
from pathlib import Path

import llvmlite.binding as llvm

from ...abi import PARALLEL
from ...errors import Error
from .. import jit
from ..forks import LINKING
from .affinity import openmp_binding

ENTRIES = "stepwell_enter", PARALLEL, "stepwell_forget_workers", "stepwell_unbind"
_MASK_BYTES = 128
_loaded: list[llvm.ResourceTracker] = []


def entries(code: bytes = b"", version: int | None = None) -> llvm.ResourceTracker:
    """The addresses of `ENTRIES`. No thread starts until a kernel needs it.

    `code` is some version of pool.ll, compiled. If it is this one, that saves 25 ms.
    """
    with LINKING:
        if not _loaded:
            source = source_for(platform.machine().replace("arm64", "aarch64"))
            pool = jit.link([code if version == version_of(source) else source], ENTRIES, {})
            jit.keep_forever(pool)
            forget = ctypes.CFUNCTYPE(None)(pool["stepwell_forget_workers"])
            os.register_at_fork(after_in_child=forget)
            _loaded.append(pool)
        return _loaded[0]


def undo_openmp_binding() -> None:
    """Lets the workers that start from now on use all of OpenMP's places, not just the first."""
    if binding := openmp_binding():
        masks = (
            sum(1 << core for core in cores if core < 8 * _MASK_BYTES)
            for cores in (binding.first_place, binding.all_places)
        )
        unbind = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)
        unbind(_loaded[0]["stepwell_unbind"])(*(x.to_bytes(_MASK_BYTES, "little") for x in masks))


def version_of(source: str) -> int:
    return zlib.crc32(source.encode())


def source_for(architecture: str) -> str:
    names = "enter.ll", "pool.ll", "workers.ll", f"pool_{architecture}.ll"
    return "\n".join(Path(__file__).with_name(name).read_text() for name in names)


def check_threads(threads: object, error: type[Error]) -> None:
    if threads is not None and (type(threads) is not int or threads < 1):
        raise error(
            f"threads must be a whole number from 1 up, but is {threads!r}. "
            "Leave it out to use every core that this process may."
        )
