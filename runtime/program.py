"""A compiled program: all that the compiler hands over, and all that a saved file holds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from .call.faults import Fault
from .call.signature import Signature
from .cpu import Needs

# Begins the message of a requirement that only chooses between variants.
ANOTHER_VARIANT = "Another variant takes these sizes."


@dataclass(frozen=True)
class Build:
    """The machine code for one target."""

    target: str
    needs: Needs
    code: Sequence[bytes]
    """Object files. The first has `stepwell_measure` and `stepwell_main`."""
    pool: bytes
    """The object file of the thread pool."""
    pool_version: int
    requirements: Sequence[str]
    """The message for each condition on the sizes."""
    faults: Sequence[Fault]
    """The fault that each nonzero status stands for: status n is `faults[n - 1]`."""
    data_sizes: Sequence[str]
    """The names of the data-dependent sizes, in the order in which the code reports them."""


@dataclass(frozen=True)
class Variant:
    """The code for the sizes at which a model takes another path."""

    signature: Signature
    builds: Sequence[Build]


@dataclass(frozen=True)
class Program:
    signature: Signature
    builds: Sequence[Build]
    """The machine code for each target, the fastest first."""
    weights: np.ndarray
    """The bytes of the weights, which all builds share."""
    state: np.ndarray
    """The initial values of the buffers that the model writes."""
    variants: Sequence[Variant] = ()
    """Further variants, with the same weights and state. A call runs the first that fits."""
    key_offset: int | None = None
    """The offset in the state of a call's random key, or None if it draws no random numbers."""

    def variant(self, n: int) -> "Program":
        """A program with only the n-th variant. The program's own code is variant 0."""
        chosen = [self, *self.variants][n]
        return replace(self, signature=chosen.signature, builds=chosen.builds, variants=())

    def with_signatures(self, signatures: Sequence[Signature]) -> "Program":
        first, *others = signatures
        variants = [Variant(x, old.builds) for x, old in zip(others, self.variants, strict=True)]
        return replace(self, signature=first, variants=variants)

    @property
    def signatures(self) -> list[Signature]:
        return [self.signature, *(variant.signature for variant in self.variants)]

    @property
    def widest_signature(self) -> Signature:
        return self.signature.spanning(self.signatures[1:])

    @property
    def build(self) -> Build:
        """The fastest build that this machine can run, or else the least demanding."""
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
