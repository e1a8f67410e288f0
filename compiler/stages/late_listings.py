"""The stages that are made only when they are read, from the stage before.

To print the loops takes as long as to build them, and few compilations are ever looked at.
"""

from ...lowering.compilation import Compilation
from ...lowering.target.cpu import Target
from ...lowering.to_llvm import machine_code
from ..pipeline import PIPELINE
from .listing import Listing
from .reading import parse_listing
from .recording import Stage

_LOOPS = {step.name: step for step in PIPELINE if step.makes_loops}
LATE = {*_LOOPS, "asm"}


def late_listing(name: str, before: Stage, target: Target) -> Listing:
    if name == "asm":
        return Listing(machine_code.assembly(before.listing.text, target))
    module = parse_listing(before.listing)
    _LOOPS[name].apply(Compilation(target=target), module)
    return Listing.of(module)
