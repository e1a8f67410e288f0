"""A program as a pickle. It holds the weights, since a file may be gone or on another machine."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ...abi import CACHE_LINE
from ...errors import ArtifactError
from ..memory import address_of, copy_of
from ..program import Program
from . import container, serialisation
from .migrations import upgraded

_BYTES_COMPARED_AT_ONCE = 1 << 20


def pickled(program: Program) -> tuple[Any, ...]:
    """The picklable parts of `program`. Arrays stay arrays, which protocol 5 does not copy."""
    return container.VERSION, *serialisation.taken_apart(program)


def unpickled(
    version: int, header: Mapping[str, Any], sections: Mapping[str, Any], mapped_file: str | None
) -> Program:
    if version > container.VERSION:
        raise ArtifactError("A newer Stepwell pickled this function.\nUpgrade Stepwell here.")
    program = serialisation.put_together(upgraded(header, version), sections)
    return replace(program, weights=_shared(program.weights, mapped_file))


def _shared(weights: np.ndarray, mapped_file: str | None) -> np.ndarray:
    """`weights`, if possible in memory that is shared with the other workers on this host."""
    if mapped_file is not None:
        with suppress(ArtifactError):
            in_file = serialisation.open_file(mapped_file, verify=False, mmap=True).weights
            if _are_equal(in_file, weights):
                return in_file
    # Such as those in Ray's object store.
    is_usable = not weights.flags.writeable and address_of(weights) % CACHE_LINE == 0
    return weights if is_usable else copy_of(weights)


def _are_equal(a: np.ndarray, b: np.ndarray) -> bool:
    step = _BYTES_COMPARED_AT_ONCE
    pieces = (slice(start, start + step) for start in range(0, len(a), step))
    return len(a) == len(b) and all(np.array_equal(a[piece], b[piece]) for piece in pieces)
