"""`stepwell.load`."""

import os

from ..errors import ArtifactError
from . import artifact
from .function import Function
from .pool import check_threads
from .program import Program


def load(path: str | os.PathLike[str], threads: int | None = None, verify: bool = True) -> Function:
    """Load what `f.save` wrote. This needs neither PyTorch nor xDSL.

    The file holds native code. Load only one that you would trust as a shared library.

    Args:
        path: A `.stepwell` file. Its weights are mapped, so replace it only by renaming.
        threads: By default, the cores that this process may use.
        verify: Whether to check the weights against their checksum. The rest always is.

    Raises:
        ArtifactError: If the file is truncated, damaged, foreign or newer, or if this machine
            cannot run its code.
    """
    check_threads(threads, ArtifactError)
    return Function(runnable_program(path, verify), threads, file=os.path.abspath(path))


def runnable_program(path: str | os.PathLike[str], verify: bool) -> Program:
    if not isinstance(path, str | os.PathLike):
        raise ArtifactError(f"Expected the path of a file, but got a {type(path).__name__}.")
    program = artifact.open_file(path, verify)
    if program.missing_features:
        raise ArtifactError(f"{path} cannot run here. {program.why_it_cannot_run}")
    return program
