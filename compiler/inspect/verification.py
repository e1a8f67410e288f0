"""The result of `f.verify`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from .tables import printable, table


@dataclass(frozen=True, repr=False)
class Verification:
    """Each stage's error against eager PyTorch. True if no stage diverges; prints as a table."""

    errors: Mapping[str, float]
    """For each stage that ran, the largest difference from eager over the largest value."""
    tolerance: float
    stage: str | None = None
    """The first stage that diverges, if any."""
    op: str | None = None
    """The line of that stage's text with the op that diverges."""
    source: str | None = None
    _why: str = ""

    @property
    def ok(self) -> bool:
        return self.stage is None

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        rows = [
            (name, "differs" if x == math.inf else f"{x:.1e}") for name, x in self.errors.items()
        ]
        verdict = [f"All these agree with eager PyTorch, to within {self.tolerance:.1e}."]
        if not self.ok:
            verdict = [f"{self.stage} is the first stage to diverge from eager PyTorch, at"]
            verdict += [f"  {self.op}", f"which comes from {self.source}."]
        lines = map(printable, filter(None, [*verdict, self._why]))
        return "\n".join([table([("stage", "error"), *rows], "<>"), *lines])
