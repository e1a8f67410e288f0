"""Sorts out which of a trace's assumptions about sizes its graph needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy

from ....dialects.source import Source
from ..capture.captured import Captured
from ..fx.calls import graph_modules
from ..fx.core import graphs_in
from .decisions import Decision
from .expressions import evaluate
from .operators import Objection, Operators
from .space import Condition, Point, Space, Values


@dataclass(frozen=True)
class Assumption:
    condition: Condition
    source: Source
    why: str = ""
    """What goes wrong where it fails, if that was looked into."""


@dataclass(frozen=True)
class Assumptions:
    needed: list[Assumption]
    open_branches: list[Assumption]
    """The model's own branches that go the other way at small sizes."""


def assumptions_of(
    captured: Captured, space: Space, symbols: Mapping[Any, Any] | None = None
) -> Assumptions:
    """`symbols` gives the formula in `space` for each symbol, if the trace has its own."""
    graphs = [*(x.graph for x in graph_modules(captured.program)), *graphs_in(captured.core.graph)]
    needed, branches, doubted = sort_decisions(_decisions(captured, space, symbols), space)

    def values(point: Point) -> Values:
        found = space.values(point)
        own = {str(x): evaluate(formula, found) for x, formula in (symbols or {}).items()}
        return Values(found | own)

    operators = Operators(graphs, values(space.example))
    objections: dict[Point, Objection | None] = {}

    def objection(point: Point) -> Objection | None:
        if point not in objections:
            objections[point] = operators.objection(values(point))
        return objections[point]

    given = [x.condition for x in needed]
    witnesses = {x: space.counterexamples(x.condition, given) for x in doubted}
    # The narrowest first. Once it is kept, it cannot be blamed on one that fails more widely.
    doubted.sort(key=lambda x: (len(witnesses[x]), str(x.condition)))
    # An inequality may be harmless just beyond its bound, and not further on. Far points come last,
    # since other sizes are small there too, and may be the ones at fault.
    far = [(x, -1) for x in doubted if not isinstance(x.condition, sympy.Ne)]
    for assumption, end in [*((x, 0) for x in doubted), *far]:
        points = [x for x in witnesses[assumption] if space.all_hold(given, x)]
        if points and (found := objection(points[end])) is not None:
            needed.append(Assumption(assumption.condition, found.source, found.why))
            given.append(assumption.condition)
    return Assumptions(needed, branches)


def sort_decisions(
    decisions: Sequence[Decision], space: Space
) -> tuple[list[Assumption], list[Assumption], list[Assumption]]:
    """Those that stand, then the model's branches and the operators' questions that may not."""
    firm, branches, doubted = list[Assumption](), list[Assumption](), list[Assumption]()
    for decision in (x for x in decisions if not space.proves(x.condition)):
        assumption = Assumption(decision.condition, decision.source)
        if decision.is_guard and not space.is_about_small_sizes(decision.condition):
            firm.append(assumption)
        else:
            (branches if decision.is_branch else doubted).append(assumption)
    return firm, branches, doubted


def renamed(decisions: Sequence[Decision], symbols: Mapping[Any, Any]) -> list[Decision]:
    return [replace(x, condition=x.condition.xreplace(symbols)) for x in decisions]


def _decisions(
    captured: Captured, space: Space, symbols: Mapping[Any, Any] | None
) -> list[Decision]:
    """With the one that every trace starts from: that no size is 1."""
    known = space.symbols if symbols is None else symbols.keys()
    decisions = [x for x in captured.decisions if x.condition.free_symbols <= known]
    asked = {x.condition for x in decisions}
    for condition in (sympy.Ne(symbol, 1) for symbol in sorted(known, key=str)):
        if condition not in asked:
            decisions.append(Decision(condition, False, False, Source()))
    return renamed(decisions, symbols or {})
