"""Sorts out which of a trace's assumptions about sizes its graph needs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import sympy

from ....dialects.source import Source
from ..capture.captured import Captured
from .decisions import Decision
from .expressions import evaluate
from .operators import Objection, Operators
from .space import Condition, Point, Space, Values

_MOST_SIZES_TRIED_ALONE = 8


@dataclass(frozen=True, eq=False)
class Assumption:
    condition: Condition
    source: Source
    is_branch: bool
    """Whether the model's own code tested the condition, and not an operator."""
    why: str = ""
    """What goes wrong where the condition fails, if that was looked into."""


@dataclass(frozen=True)
class Assumptions:
    needed: list[Assumption]
    open_branches: list[Assumption]
    """The model's own branches that go the other way at small sizes, perhaps to the same graph."""
    objection: Callable[[Point], Objection | None] = lambda _: None
    """Returns the first operator that behaves differently at a point than in the trace."""

    @property
    def all(self) -> list[Assumption]:
        return [*self.open_branches, *self.needed]


def assumptions_of(captured: Captured, space: Space, symbols: Mapping[Any, Any]) -> Assumptions:
    """The assumptions about sizes that a trace's graph needs, and the branches that it took.

    `symbols` gives the formula in `space` for each symbol of the trace.
    """
    formulas = {str(symbol): formula for symbol, formula in symbols.items()}

    def values(point: Point) -> Values:
        known = space.values(point)
        return Values(lambda name: evaluate(formulas[name], known))

    objection = cache(lambda point: operators.objection(values(point)))
    operators = Operators(captured, values(space.example))
    needed, branches, doubted = _sorted(_decisions(captured, symbols), space)
    given = [x.condition for x in needed]
    if len(space.names) > _MOST_SIZES_TRIED_ALONE:
        corners = list(space.mixed_corners())
        if all(space.all_hold(given, x) and objection(x) is None for x in corners):
            doubted = [x for x in doubted if not _keeps_out_one(x.condition)]

    witnesses = {x: space.counterexamples(x.condition, given) for x in doubted}
    # The narrowest first. Once it is kept, it cannot be blamed on one that fails more widely.
    doubted.sort(key=lambda x: (len(witnesses[x]), str(x.condition)))
    # An inequality may be harmless just beyond its bound, and not further on. Far points come last,
    # since other sizes are small there too, and may be the ones at fault.
    far = [(x, -1) for x in doubted if not isinstance(x.condition, sympy.Ne)]
    for assumption, end in [*((x, 0) for x in doubted), *far]:
        points = [x for x in witnesses[assumption] if space.all_hold(given, x)]
        if points and (found := objection(points[end])) is not None:
            needed.append(Assumption(assumption.condition, found.source, False, found.why))
            given.append(assumption.condition)
    return Assumptions(needed, branches, objection)


def branches_of(captured: Captured, space: Space, symbols: Mapping[Any, Any]) -> Assumptions:
    """The assumptions from the model's own branches alone, for a trace whose graph is not used."""
    firm, branches, _ = _sorted([x for x in _decisions(captured, symbols) if x.is_branch], space)
    return Assumptions(firm, branches)


def _sorted(
    decisions: Sequence[Decision], space: Space
) -> tuple[list[Assumption], list[Assumption], list[Assumption]]:
    """Splits the decisions into firm ones, doubtful model branches and doubtful operator tests."""
    firm, branches, doubted = list[Assumption](), list[Assumption](), list[Assumption]()
    for decision in (x for x in decisions if not space.proves(x.condition)):
        assumption = Assumption(decision.condition, decision.source, decision.is_branch)
        if decision.is_guard and not space.is_about_small_sizes(decision.condition):
            firm.append(assumption)
        else:
            (branches if decision.is_branch else doubted).append(assumption)
    return firm, branches, doubted


def _keeps_out_one(condition: Condition) -> bool:
    return isinstance(condition, sympy.Ne) and condition.lhs.is_Symbol and condition.rhs == 1


def _decisions(captured: Captured, symbols: Mapping[Any, Any]) -> list[Decision]:
    """The trace's decisions, plus its implicit ones: that no size is 1 or outside its range."""
    decisions = [x for x in captured.decisions if x.condition.free_symbols <= symbols.keys()]
    asked, ranges = {x.condition for x in decisions}, captured.program.range_constraints
    for symbol in sorted(symbols, key=str):
        if (condition := sympy.Ne(symbol, 1)) not in asked:
            decisions.append(Decision(condition, False, False, Source()))
        if symbol in ranges and ranges[symbol].upper < 2**62:
            beyond = {symbol: ranges[symbol].upper + 1}
            if not any(
                x.is_guard and x.condition.xreplace(beyond) is sympy.false for x in decisions
            ):
                decisions.append(Decision(symbol <= ranges[symbol].upper, False, True, Source()))
    return [replace(x, condition=x.condition.xreplace(symbols)) for x in decisions]
