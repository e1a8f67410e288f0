"""All that the compiler hands over, and all that a saved file holds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .cpu import Needs
from .faults import Fault
from .signature import Signature


@dataclass(frozen=True)
class Build:
    """The machine code for one target."""

    target: str
    needs: Needs
    code: Sequence[bytes]
    """Object files. The first has `stepwell_measure` and `stepwell_main`."""
    pool: bytes
    """One with the worker threads."""
    pool_version: int
    requirements: Sequence[str]
    """The message for each condition on the sizes."""
    faults: Sequence[Fault]
    """What each status from 1 on means."""
    found_sizes: Sequence[str]
    """The sizes that come from data, as the code reports them."""


@dataclass(frozen=True)
class Program:
    signature: Signature
    builds: Sequence[Build]
    """The fastest first."""
    weights: np.ndarray
    """For all builds."""
    state: np.ndarray
    """The first values of the buffers that the model writes."""

    @property
    def build(self) -> Build:
        """The fastest that this machine can run, or else the least demanding."""
        return next((x for x in self.builds if not x.needs.missing()), self.builds[-1])

    @property
    def missing_features(self) -> Sequence[str]:
        return self.build.needs.missing()

    @property
    def why_it_cannot_run(self) -> str:
        return (
            f"The code for {self.build.target} needs {', '.join(self.missing_features)}, "
            "which this CPU lacks.\n"
            "Compile on this machine without `target`, or with a `target` that it can run."
        )
