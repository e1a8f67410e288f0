"""Links machine code into this process."""

import ctypes
import itertools
from collections.abc import Mapping, Sequence
from functools import lru_cache

import llvmlite.binding as llvm

from ..errors import ArtifactError
from .forks import LINKING

_serial = itertools.count()
# An engine takes 250 kB, and keeps 10 kB of each library that it has ever had.
_LIBRARIES_PER_ENGINE = 16


@lru_cache(maxsize=1)
def _engine(generation: int) -> llvm.LLJIT:
    """The JIT engine for one generation of libraries. It lives as long as any of them."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # JITLink keeps an object in one piece. The older linker maps each section by itself, and aborts
    # the process if they happen to land more than 2 GB apart.
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def keep_forever(owner: object) -> None:
    """Never free `owner`, not even at exit, when other threads may still be running its code."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


def link(
    code: Sequence[bytes | str], exports: Sequence[str], imports: Mapping[str, int]
) -> llvm.ResourceTracker:
    """Load object files or LLVM IR. The result maps `exports` to addresses while it lives."""
    library = llvm.JITLibraryBuilder().add_current_process()
    for part in code:
        library.add_object_img(part) if isinstance(part, bytes) else library.add_ir(part)
    for name, address in imports.items():
        library.import_symbol(name, address)
    for name in exports:
        library.export_symbol(name)
    try:
        with LINKING:
            serial = next(_serial)
            return library.link(_engine(serial // _LIBRARIES_PER_ENGINE), f"stepwell{serial}")
    except RuntimeError as error:
        raise ArtifactError(
            f"The machine code cannot be linked in this process: {error}"
        ) from error
