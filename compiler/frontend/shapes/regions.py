"""Covers the sizes that a model takes with traces, each of which holds in a region of them.

For each assumption of a trace, the model is traced again at sizes that break it. If that gives the
same graph, as it does for most `if length > 1`, the graph serves both regions. If not, the new one
is compiled too, as a variant. The search for such sizes only decides how much is served. A call
runs a graph only if all the conditions of its trace hold.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import sympy

from ....errors import CompileError
from ..capture.captured import Captured
from ..capture.failures import shortened
from ..fx.calls import user_inputs
from .assumptions import Assumption, Assumptions, assumptions_of, branches_of
from .equivalence import are_same
from .expressions import evaluate, shape_of
from .inputs import TensorInput
from .space import Condition, Point, Space

MOST_VARIANTS, MOST_TRACES = 8, 32
# Each set of sizes that are 0 takes a variant of its own. These are small, and counted apart.
MOST_EMPTY_SIZES = 4
_MOST_NEW_ELEMENTS = 1 << 26
# Whether a caller will ever pass these sizes, by their names. No variant is sought for others.
Wanted: TypeAlias = Callable[[Mapping[str, int]], bool]


@dataclass(eq=False)
class Region:
    captured: Captured
    space: Space
    """The space of sizes, with this trace's sizes as its example."""
    symbols: Mapping[Any, Any]
    """For each symbol of the trace, its formula in those of the first trace."""
    pins: list[Condition]
    """The equalities by which the trace has specialised sizes, or has tied them to each other."""
    assumed: Assumptions
    host: "Region | None" = None
    """The other region whose graph serves this region too, if any."""
    cause: "tuple[Region, Assumption] | None" = None
    """The region and the assumption that this region was traced to break."""
    refused: dict[Assumption, str] = field(default_factory=dict)
    """For an assumption of this region, why no variant serves the sizes that break it."""

    @property
    def conditions(self) -> list[Condition]:
        return [*self.pins, *(x.condition for x in self.assumed.all)]

    def holds(self, point: Point) -> bool:
        inherited = [x.condition for x in self.host.assumed.needed] if self.host else []
        conditions = *self.conditions, *inherited
        return self.space.admits(point) and self.space.all_hold(conditions, point)


class _Refused(Exception):
    pass


class Regions:
    def __init__(
        self, first: Captured, inputs: Sequence[TensorInput], space: Space, wanted: Wanted | None
    ) -> None:
        self._inputs, self._space, self._wanted = inputs, space, wanted
        symbols = {symbol: symbol for symbol in space.symbols}
        self.found = [Region(first, space, symbols, [], assumptions_of(first, space, symbols))]
        self.traces: list[tuple[dict[int, list[int]], Captured | None]] = []
        """The shapes of each further trace, and its result."""
        self._failures: dict[Point, str] = {}
        self.never_empty: dict[int, str] = {}
        """For each size whose range admits 0 but which cannot be 0, the reason."""
        if first.original is not None:
            for region in self.found:  # which grows
                for assumption in region.assumed.all:
                    self._cover(region, assumption)
                self._cover_empty_sizes(region)

    @property
    def variants(self) -> list[Region]:
        """The regions that have a graph of their own, the first included."""
        return [region for region in self.found if region.host is None]

    def drop(self, variant: Region, error: CompileError) -> None:
        """Removes a variant that failed to compile, and the regions that its graph serves."""
        self.found = [x for x in self.found if variant not in (x, x.host)]
        if variant.cause is not None:
            variant.cause[0].refused[variant.cause[1]] = _first_line(error)
        else:
            self.never_empty |= dict.fromkeys(variant.space.empty, _first_line(error))

    def shapes_at(self, point: Point) -> dict[int, list[int]]:
        values = self._space.values(point)
        return {x.leaf: [evaluate(n, values) for n in shape_of(x.node)] for x in self._inputs}

    def _cover(self, region: Region, assumption: Assumption) -> None:
        try:
            while points := self._uncovered(region, assumption):
                self._require_a_chance(region, assumption, points[0])
                new = self._region_at(points[0], region.host or region)
                if (
                    new.host is None
                    and len(points) > MOST_VARIANTS
                    and len(new.pins) > len(region.pins)
                ):
                    if not any(map(new.holds, points[1:])):
                        raise _Refused("the model then needs a graph for each size")
                new.cause = region, assumption
                self.found.append(new)
        except _Refused as why:
            region.refused[assumption] = str(why)
        if not assumption.is_branch:  # it may keep out sizes that were refused for another
            for point in region.space.counterexamples(assumption.condition, []):
                if (
                    _takes_its_branches(region, point, assumption)
                    and (why := self._refusal(point)) is not None
                ):
                    region.refused.setdefault(assumption, why)

    def _refusal(self, point: Point) -> str | None:
        """Why nothing serves these sizes, if that has been found out."""
        if any(region.holds(point) for region in self.found):
            return None
        for region in self.found:
            for x, why in region.refused.items():
                if not region.space.holds(x.condition, point) and _takes_its_branches(
                    region, point, x
                ):
                    return why
        return None

    def _uncovered(self, region: Region, assumption: Assumption) -> list[Point]:
        """Unserved points that break the assumption and the fewest others, the nearest first."""
        space, others = region.space, [x for x in region.assumed.all if x is not assumption]
        broken = {
            point: sum(not space.holds(x.condition, point) for x in others)
            for point in space.counterexamples(assumption.condition, [], is_far=True)
            if self._wanted is None or self._wanted(dict(zip(space.names, point, strict=True)))
            if not any(x.holds(point) for x in self.found) and self._refusal(point) is None
        }
        least = min(broken.values(), default=0)
        return [point for point, count in broken.items() if count == least]

    def _require_a_chance(self, region: Region, assumption: Assumption, point: Point) -> None:
        """Raises `_Refused` to skip a trace that would fail, or that nobody has asked for."""
        if assumption.is_branch:
            return
        given = region.captured.given
        if given is not None and given.may_be_static:
            raise _Refused(assumption.why)
        if _takes_its_branches(region, point, assumption):
            if (objection := region.assumed.objection(point)) and objection.fails_the_model:
                raise _Refused(objection.why)

    def _cover_empty_sizes(self, region: Region) -> None:
        may_be_empty = self._space.may_be_empty
        for n in sorted(may_be_empty - region.space.empty - self.never_empty.keys()):
            point = region.space.example_with(n, 0)
            try:
                if len(may_be_empty) > MOST_EMPTY_SIZES:
                    raise _Refused(f"more than {MOST_EMPTY_SIZES} sizes admit 0")
                if not any(x.holds(point) for x in self.found):
                    self.found.append(self._region_at(point, None))
            except _Refused as why:
                self.never_empty[n] = str(why)

    def _region_at(self, point: Point, host: Region | None) -> Region:
        other = self._trace_at(point)
        symbols, pins = self._relate(other, point)
        space, first = self._space.around(point, pins), self.found[0].captured
        if host is not None and self._serves(host, other, symbols, pins, point):
            if not (other.state.harmless or set()) <= (first.state.harmless or set()):
                raise _Refused("the model then keeps other state")
            region = Region(other, space, symbols, pins, branches_of(other, space, symbols), host)
        else:
            if other.state != first.state:
                raise _Refused("the model then keeps other state")
            if not space.empty and sum(not x.space.empty for x in self.variants) == MOST_VARIANTS:
                raise _Refused(f"the model then needs more than {MOST_VARIANTS} variants")
            try:
                region = Region(other, space, symbols, pins, assumptions_of(other, space, symbols))
            except CompileError as error:
                raise _Refused(_first_line(error)) from None
        if not region.holds(point):
            raise _Refused("no trace holds at that size")
        return region

    def _serves(
        self, host: Region, other: Captured, symbols: Any, pins: Sequence[Condition], point: Point
    ) -> bool:
        """Whether the graph of `host` is right for the region of another trace."""
        needed = [*host.pins, *(x.condition for x in host.assumed.needed)]
        if not (host.space.admits(point) and host.space.all_hold(needed, point)):
            return False
        fixed = {x.lhs: x.rhs for x in pins if x.lhs.is_Symbol and x.rhs.is_Integer}
        own = {symbol: formula.xreplace(fixed) for symbol, formula in host.symbols.items()}
        return are_same((host.captured.program, own), (other.program, symbols))

    def _trace_at(self, point: Point) -> Captured:
        if point in self._failures:
            raise _Refused(self._failures[point])
        if len(self.traces) == MOST_TRACES:
            raise _Refused(f"the model then needs more than {MOST_TRACES} traces")
        shapes, first = self.shapes_at(point), self.found[0].captured
        if self._elements_at(point) > self._elements_at(self._space.example) + _MOST_NEW_ELEMENTS:
            raise _Refused("the inputs are then too large to trace")
        try:
            other = first.traced_at(shapes)
        except CompileError as error:
            self.traces.append((shapes, None))
            self._failures[point] = _first_line(error.__cause__ or error)
            raise _Refused(self._failures[point]) from None
        self.traces.append((shapes, other))
        return other

    def _elements_at(self, point: Point) -> int:
        return sum(map(math.prod, self.shapes_at(point).values()))

    def _relate(self, other: Captured, point: Point) -> tuple[dict[Any, Any], list[Condition]]:
        """The formula for each symbol of the other trace, and the sizes that it has fixed."""
        theirs, empty = user_inputs(other.program), self._space.around(point, []).empty
        pairs = [
            (own, its)
            for x in self._inputs
            for own, its in zip(shape_of(x.node), shape_of(theirs[x.leaf]), strict=True)
            if empty.isdisjoint(self._space.sizes_in(own))
        ]
        symbols = {its: own for own, its in reversed(pairs) if its.is_Symbol}
        if not all(its.free_symbols <= symbols.keys() for _, its in pairs):
            raise _Refused("no trace holds at that size")
        equal = (sympy.Eq(own, its.xreplace(symbols)) for own, its in pairs)
        return symbols, [x for x in dict.fromkeys(equal) if x is not sympy.true]


def _takes_its_branches(region: Region, point: Point, but: Assumption) -> bool:
    branches = (x.condition for x in region.assumed.all if x.is_branch and x is not but)
    return region.space.admits(point) and region.space.all_hold([*region.pins, *branches], point)


def _first_line(error: BaseException) -> str:
    """The first line of the error's message, with the second if the first ends in a colon."""
    first, _, rest = str(error).partition("\n")
    second = rest.partition("\n")[0].strip() if first.endswith(":") else ""
    return shortened(f"{first} {second}").rstrip(":.")
