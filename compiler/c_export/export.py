"""Implements `f.export_c`, which writes the object file, the C header and the weights."""

import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import fields
from itertools import product
from pathlib import Path

from ...errors import ArtifactError
from ...interrupts import uninterrupted
from ...lowering.target.cpu import fastest_first
from ...lowering.to_llvm.machine_code import Module, linked_object_file
from ...runtime.artifact import container, serialisation
from ...runtime.artifact.files import replacing
from ...runtime.program import Program
from ...runtime.threads import pool
from ..inspect.record import Record
from .header import Symbols, header_of


def check_c_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name):
        raise ArtifactError(
            f"{name!r} cannot begin the names in a C header.\n"
            "Use up to 100 letters, digits and underscores, with a letter first."
        )


def check_one_architecture(architectures: Iterable[str]) -> None:
    if len(set(architectures)) > 1:
        raise ArtifactError(
            "An object file holds the code for one architecture.\n"
            "Compile for x86-64 and for Arm by themselves, and export each."
        )


def export(
    program: Program, records: Sequence[Record], folder: str | os.PathLike[str], name: str
) -> None:
    """Write `name`.o, .h and .weights into `folder`. `records` has one for each variant."""
    check_c_name(name)
    check_one_architecture(build.needs.architecture for build in program.builds)
    if len({(*x.output_names, *(y.dtype for y in x.outputs)) for x in program.signatures}) > 1:
        raise ArtifactError(
            "At some sizes the model returns other tensors or dtypes, but C has one struct.\n"
            "Compile for a range of sizes in which it returns the same ones."
        )
    targets = fastest_first(records[0].targets)  # as the program's builds are
    stem = _made(folder) / name
    with ExitStack() as renaming, ExitStack() as drafts:  # all three are replaced, or none
        weights, code, header = (
            drafts.enter_context(replacing(stem.with_suffix(suffix), ArtifactError))
            for suffix in (".weights", ".o", ".h")
        )
        # Each file names the others by a digest, so that those of two exports cannot be mixed.
        placement = container.write(weights, *serialisation.taken_apart(program))
        workers = pool.source_for(records[0].target.architecture)
        ours, pools = (
            hashlib.sha256(x).hexdigest()[:8] for x in (placement.prefix, workers.encode())
        )
        names = {entry: f"{entry}_{pools}" for entry in pool.ENTRIES}
        modules = [
            Module(
                record.llvm_for(target.name),
                target,
                {f"stepwell_{x}": f"{name}_{x}_{ours}_{n}" for x in ("measure", "main")},
            )
            for n, (target, record) in enumerate(product(targets, records))
        ]
        symbols = Symbols(*(names[f"stepwell_{field.name}"] for field in fields(Symbols)))
        code.write(linked_object_file(modules, workers, names))
        functions = [list(module.symbols.values()) for module in modules]
        header.write(header_of(program, name, symbols, functions, placement).encode())
        renaming.enter_context(uninterrupted())


def _made(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise ArtifactError(f"Expected the path of a folder, but got a {type(folder).__name__}.")
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", error)
        raise ArtifactError(f"Cannot make the folder {folder}: {why}.") from error
    return Path(folder)
