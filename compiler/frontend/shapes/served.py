"""Decides the sizes that a function serves: the range of each, and the conditions of a call."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import sympy

from ....lowering.compilation import Remark
from ..capture.captured import Captured
from .assumptions import Assumption, assumptions_of
from .branches import Branches, Region
from .inputs import TensorInput
from .sizes import Sizes
from .space import Condition, Space


@dataclass(frozen=True)
class Served:
    requirements: list[tuple[Condition, str]] = field(default_factory=list)
    """With the message for a call that breaks it."""
    variants: list[Region] = field(default_factory=list)
    remarks: list[Remark] = field(default_factory=list)
    traces: list[tuple[dict[int, list[int]], Captured | None]] = field(default_factory=list)
    """The further traces that all this rests on, each with its shapes."""
    smallest: dict[int, list[int]] | None = None
    """The inputs' shapes where every size is at its least, if the first graph serves those."""


def served_sizes(captured: Captured, inputs: Sequence[TensorInput], sizes: Sizes) -> Served:
    """Also lowers the ranges in `sizes`, from where export starts them to where the graph holds."""
    if not sizes.least_wanted:
        return Served()
    space = Space(sizes, inputs)
    found = assumptions_of(captured, space)
    branches = Branches(captured, inputs, space, [x.condition for x in found.needed])
    needed = [*found.needed, *_either(branches.follow(found.open_branches), branches.regions)]
    variants = [region for region in branches.regions if region.is_variant]

    remarks = _raise_least(space, needed)
    for name, least in zip(space.names, space.least, strict=True):
        sizes.ranges[name] = replace(sizes.ranges[name], least=least)
    for region in variants:
        message = f"the model takes another path where {space.text(sympy.And(*region.conditions))}"
        source = found.open_branches[0].source.file_and_line
        remarks.append(Remark("import", True, f"{message}, which is compiled too", source))
    requirements = [
        (x.condition, f"{_subject(x)} needs {space.text(x.condition)}")
        for x in needed
        if not space.proves(x.condition, by_cases=isinstance(x.condition, sympy.Or))
    ]
    is_served = space.all_hold((x.condition for x in needed), space.least) and not any(
        space.all_hold(region.conditions, space.least) for region in variants
    )
    smallest = branches.shapes_at(space.least) if is_served else None
    return Served(requirements, variants, remarks, branches.traces, smallest)


def _either(branches: Sequence[Assumption], regions: Sequence[Region]) -> list[Assumption]:
    """A branch goes as in the first trace, or another trace covers the call."""
    others = [sympy.And(*region.conditions) for region in regions]
    return [replace(x, condition=sympy.Or(x.condition, *others)) for x in branches]


def _raise_least(space: Space, needed: Sequence[Assumption]) -> list[Remark]:
    """A condition on one size becomes the start of its range, as far as it can."""
    remarks: list[Remark] = []
    for n, name in enumerate(space.names):
        own = [x for x in needed if space.sizes_in(x.condition) == [n]]
        blamed: Any = None
        while space.least[n] < space.example[n]:
            if not (broken := [x for x in own if not space.holds(x.condition, space.least)]):
                break
            blamed = max(broken, key=lambda x: bool(x.why))
            space.least = (*space.least[:n], space.least[n] + 1, *space.least[n + 1 :])
        if blamed is not None:
            why = blamed.why or f"the model needs {space.text(blamed.condition)}"
            message = f'"{name}" cannot be {space.least[n] - 1}: {why}'
            remarks.append(Remark("import", False, message, blamed.source.file_and_line))
    return remarks


def _subject(assumption: Assumption) -> str:
    source = assumption.source
    return f"The model at {source.file_and_line}" if source.line else "The exported graph"
