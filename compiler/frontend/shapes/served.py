"""Decides the sizes that a graph serves: the range of each, and the conditions of a call."""

import linecache
from collections.abc import Iterator
from dataclasses import dataclass

import sympy

from ....dialects.graph import SizeRange
from ....lowering.compilation import Remark
from ....runtime.program import ANOTHER_VARIANT
from ..capture.failures import shortened
from .assumptions import Assumption
from .expressions import as_python
from .regions import Region, Regions
from .sizes import Sizes
from .space import Point

# A longer formula says less than the line that it comes from.
_LONGEST_FORMULA = 60


@dataclass(frozen=True)
class Served:
    sizes: Sizes
    """The named sizes, in the symbols of the graph's own trace."""
    first_sizes: Sizes
    """The named sizes in the first trace's symbols, in which the requirements are written."""
    requirements: list[tuple[str, str]]
    """The code of each condition, with the message for a call that breaks it."""
    limits: dict[str, str]
    """For a size, what in the model has narrowed its range."""
    remarks: list[Remark]
    smallest: Point | None
    """The point at which every size is at its minimum, if the graph serves it."""


def served_by(variant: Region, regions: Regions, sizes: Sizes) -> Served:
    serving = _Serving(variant, regions)
    space, limits, remarks = serving.space, dict[str, str](), serving.remarks()
    for name, value, blamed in serving.refused_ends():
        limits[name] = f"{limits.get(name, '')} {serving.explained(blamed)}.".strip()
        if value < space.ranges[name][0]:
            why = serving.refused[blamed] or f"the model needs {space.text(blamed.condition)}"
            remarks.append(_remark(False, f'"{name}" cannot be {value}: {why}', blamed))

    conditions = [(x, f"{ANOTHER_VARIANT} This one needs {space.text(x)}") for x in variant.pins]
    conditions += [(condition, serving.message(x)) for x, condition in serving.needed.items()]
    # A call that is on another variant's path should not be told what this one lacks.
    conditions.sort(key=lambda x: not x[1].startswith(ANOTHER_VARIANT))
    requirements = [
        (as_python(condition), message)
        for condition, message in conditions
        if not space.proves(condition, by_cases=isinstance(condition, sympy.Or))
    ]
    smallest = space.least if space.all_hold((x for x, _ in conditions), space.least) else None
    ranges = {name: SizeRange(name, *ends) for name, ends in space.ranges.items()}
    own = sizes.of_variant(variant.symbols, ranges)
    return Served(own, sizes, requirements, limits, remarks, smallest)


class _Serving:
    def __init__(self, variant: Region, regions: Regions) -> None:
        self._variant, self._regions = variant, regions
        self._alike = [region for region in regions.found if region.host is variant]
        self.refused = {x: why for each in regions.found for x, why in each.refused.items()}
        # A branch goes as in its own trace, or as in another one that has given the same graph.
        others = [sympy.And(*region.conditions) for region in self._alike]
        self.needed = {x: x.condition for x in variant.assumed.needed}
        self.needed |= {x: sympy.Or(x.condition, *others) for x in variant.assumed.open_branches}
        self.space = variant.space.narrowed([*variant.pins, *self.needed.values()])

    def remarks(self) -> list[Remark]:
        names, cause = self.space.names, self._variant.cause
        if self._variant is self._regions.found[0]:
            never = self._regions.never_empty.items()
            return [_remark(False, f'"{names[n]}" cannot be 0: {why}', None) for n, why in never]
        where = [f"{names[n]} == 0" for n in sorted(self.space.empty)]
        where += [self.space.text(sympy.Not(cause[1].condition))] if cause else []
        message = f"the model takes another path where {' and '.join(where)}"
        return [_remark(True, f"{message}, which is compiled as a variant", cause and cause[1])]

    def refused_ends(self) -> Iterator[tuple[str, int, Assumption]]:
        """Each value just outside a range that no variant serves, and what keeps it out."""
        wide = self._variant.space
        for n, (name, (least, most)) in enumerate(self.space.ranges.items()):
            own = [
                x
                for x, condition in self.needed.items()
                if x in self.refused and wide.sizes_in(condition) == [n]
            ]
            for value in (least - 1, *([] if most is None else [most + 1])) if own else ():
                point = wide.example_with(n, value)
                broken = [
                    x for x in own if wide.admits(point) and not wide.holds(self.needed[x], point)
                ]
                if broken:
                    yield (
                        name,
                        value,
                        max(broken, key=lambda x: (x.source.line > 0, self.refused[x])),
                    )

    def message(self, assumption: Assumption) -> str:
        if assumption in self._variant.assumed.open_branches and assumption not in self.refused:
            assumption = next((x for each in self._alike for x in each.refused), assumption)
        is_covered = assumption not in self.refused and len(self._regions.variants) > 1
        return f"{ANOTHER_VARIANT} " * is_covered + self.explained(assumption)

    def explained(self, assumption: Assumption) -> str:
        space, source, condition = self.space, assumption.source, assumption.condition
        if len(formula := space.text(condition)) > _LONGEST_FORMULA:
            formula = "another " + " or ".join(space.names[n] for n in space.sizes_in(condition))
        text = f"The model at {source.file_and_line}" if source.line else "The exported graph"
        text += f" needs {formula}"
        if code := shortened(linecache.getline(source.file, source.line)):
            text += f", in `{code}`"
        return f"{text} ({why})" if (why := self.refused.get(assumption)) else text


def _remark(is_applied: bool, message: str, about: Assumption | None) -> Remark:
    where = about.source.file_and_line if about else "<unknown>:0"
    return Remark("import", is_applied, message, where)
