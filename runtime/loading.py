"""Implements `stepwell.load`."""

import os

from ..errors import ArtifactError
from .artifact import serialisation
from .function import Function
from .program import Program
from .threads.pool import check_threads


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    verify: bool = True,
    mmap: bool = False,
) -> Function:
    """Load what `f.save` wrote. This needs neither PyTorch nor xDSL.

    The file holds native code. Load only one that you would trust as a shared library.

    Args:
        path: A `.stepwell` file.
        threads: By default, the cores that this process may use.
        verify: Whether to check the weights against their checksum. The rest always is.
        mmap: Map the file instead of reading it, so that all processes on a host share one copy
            of the weights. The file must then be replaced only by renaming, as `f.save` does.

    Raises:
        ArtifactError: If the file is truncated, damaged, foreign or newer, or if this machine
            cannot run its code.
    """
    check_threads(threads, ArtifactError)
    program = runnable_program(path, verify, mmap)
    return Function(program, threads, mapped_file=os.path.abspath(path) if mmap else None)


def runnable_program(path: str | os.PathLike[str], verify: bool, mmap: bool = False) -> Program:
    if not isinstance(path, str | os.PathLike):
        raise ArtifactError(f"Expected the path of a file, but got a {type(path).__name__}.")
    program = serialisation.open_file(path, verify, mmap)
    if program.missing_features:
        raise ArtifactError(f"{path} cannot run here. {program.why_it_cannot_run}")
    return program
