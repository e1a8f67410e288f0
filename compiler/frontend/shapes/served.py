"""Decides the sizes that a graph serves: the range of each, and the conditions of a call."""

import linecache
from dataclasses import dataclass, field

import sympy

from ....dialects.graph import SizeRange
from ....lowering.compilation import Remark
from ....runtime.program import ANOTHER_VARIANT
from ..capture.failures import shortened
from .assumptions import Assumption
from .expressions import as_python
from .regions import Region, Regions
from .sizes import Sizes
from .space import Condition, Point, Space

# A longer formula says less than the line that it comes from.
_LONGEST_FORMULA = 60


@dataclass(frozen=True)
class Served:
    sizes: Sizes
    """With the symbols of the graph's own trace."""
    first_sizes: Sizes
    """With those of the first trace, in which the requirements are written."""
    requirements: list[tuple[str, str]] = field(default_factory=list)
    """The code of each condition, with the message for a call that breaks it."""
    limits: dict[str, str] = field(default_factory=dict)
    """For a size, what in the model has narrowed its range."""
    remarks: list[Remark] = field(default_factory=list)
    smallest: Point | None = None
    """Where every size is at its least, if the graph serves that."""


def served_by(variant: Region, regions: Regions, sizes: Sizes) -> Served:
    alike = [sympy.And(*x.conditions) for x in regions.found if x.host is variant]
    refused = {x: why for region in regions.found for x, why in region.refused.items()}
    inner = [x for each in regions.found if each.host is variant for x in each.refused]
    # A branch goes as in its own trace, or as in another one that has given the same graph.
    needed = {x: x.condition for x in variant.assumed.needed}
    needed |= {x: sympy.Or(x.condition, *alike) for x in variant.assumed.open_branches}
    space = variant.space.narrowed([*variant.pins, *needed.values()])

    ranges = {name: SizeRange(name, *ends) for name, ends in space.ranges.items()}
    limits, remarks = _limits(
        variant.space, space, {x: needed[x] for x in needed if x in refused}, refused
    )
    if variant is regions.found[0]:
        for n, why in regions.never_empty.items():
            remarks.append(_remark(False, f'"{space.names[n]}" cannot be 0: {why}', None))
    else:
        where = _describe(variant, space)
        message = f"the model takes another path where {where}, which is compiled as a variant"
        remarks.append(_remark(True, message, variant.cause and variant.cause[1]))

    def message_for(assumption: Assumption) -> str:
        blamed = (
            next(iter(inner), assumption)
            if assumption in variant.assumed.open_branches and assumption not in refused
            else assumption
        )
        text = _needs(blamed, space, refused.get(blamed, ""))
        is_covered = blamed not in refused and len(regions.variants) > 1
        return f"{ANOTHER_VARIANT} {text}" if is_covered else text

    conditions = [(x, f"{ANOTHER_VARIANT} This one needs {space.text(x)}") for x in variant.pins]
    conditions += [(condition, message_for(x)) for x, condition in needed.items()]
    conditions.sort(key=lambda x: not x[1].startswith(ANOTHER_VARIANT))
    open_ = [x for x in conditions if not space.proves(x[0], isinstance(x[0], sympy.Or))]
    requirements = [(as_python(condition), message) for condition, message in open_]
    is_served = space.all_hold((x for x, _ in conditions), space.least)
    own = sizes.of_variant(variant.symbols, ranges)
    return Served(own, sizes, requirements, limits, remarks, space.least if is_served else None)


def _limits(
    wide: Space, narrow: Space, needed: dict[Assumption, Condition], refused: dict[Assumption, str]
) -> tuple[dict[str, str], list[Remark]]:
    limits, remarks = dict[str, str](), list[Remark]()
    for n, name in enumerate(wide.names):
        (least, most), (wanted_least, wanted_most) = narrow.ranges[name], wide.ranges[name]
        beyond = [least - 1] * (least > wanted_least) + (
            [most + 1] if most and most != wanted_most else []
        )
        for value in beyond:
            point = (*narrow.example[:n], value, *narrow.example[n + 1 :])
            own = (x for x in needed if wide.sizes_in(needed[x]) == [n])
            if broken := [x for x in own if not wide.holds(needed[x], point)]:
                blamed = max(broken, key=lambda x: (bool(x.source.line), bool(refused[x])))
                limits[name] = (
                    f"{limits.get(name, '')} {_needs(blamed, wide, refused[blamed])}.".strip()
                )
                if value < least:
                    why = refused[blamed] or f"the model needs {wide.text(blamed.condition)}"
                    remarks.append(_remark(False, f'"{name}" cannot be {value}: {why}', blamed))
    return limits, remarks


def _needs(assumption: Assumption, space: Space, why: str) -> str:
    source, formula = assumption.source, space.text(assumption.condition)
    if len(formula) > _LONGEST_FORMULA:
        formula = (
            f"another {' or '.join(space.names[n] for n in space.sizes_in(assumption.condition))}"
        )
    subject = f"The model at {source.file_and_line}" if source.line else "The exported graph"
    code = shortened(linecache.getline(source.file, source.line))
    return (
        f"{subject} needs {formula}{f', in `{code}`' if code else ''}{f' ({why})' if why else ''}"
    )


def _describe(variant: Region, space: Space) -> str:
    if space.empty:
        return " and ".join(f"{space.names[n]} == 0" for n in sorted(space.empty))
    assert variant.cause is not None
    return space.text(sympy.Not(variant.cause[1].condition))


def _remark(is_applied: bool, message: str, about: Assumption | None) -> Remark:
    return Remark(
        "import", is_applied, message, about.source.file_and_line if about else "<unknown>:0"
    )
