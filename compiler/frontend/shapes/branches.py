"""Follows the branches that a model takes at small sizes, by tracing it there.

If that trace is the same graph, as it is for most `if length > 1`, the first graph serves those
sizes too. If not, it is compiled beside the first, as a variant.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

from ....errors import CompileError
from ..capture.captured import Captured
from ..fx.calls import outputs_of
from ..fx.numbering import Numbering
from ..torch_compat import pytree
from .assumptions import Assumption, assumptions_of, renamed, sort_decisions
from .expressions import evaluate
from .inputs import TensorInput
from .space import Condition, Point, Space

MOST_TRACES = 8


@dataclass(frozen=True)
class Region:
    """Sizes that another trace covers."""

    conditions: list[Condition]
    captured: Captured
    symbols: Mapping[Any, Any]
    """For each symbol of that trace, its formula in those of the first."""
    is_variant: bool


@dataclass
class Branches:
    first: Captured
    inputs: Sequence[TensorInput]
    space: Space
    required: Sequence[Condition]
    """What every call has to meet anyway."""
    regions: list[Region] = field(default_factory=list)
    traces: list[tuple[dict[int, list[int]], Captured | None]] = field(default_factory=list)
    """The shapes of each further trace, and its result."""

    def follow(self, branches: Sequence[Assumption]) -> list[Assumption]:
        """Returns the branches, and with those that are still refused, the reason."""
        usual, reasons = [x.condition for x in branches], dict[Condition, str]()
        waiting: list[tuple[Condition, Condition, list[Condition]]] = [(x, x, []) for x in usual]
        tried = set[Point]()
        while waiting:
            root, condition, within = waiting.pop(0)
            points = self.space.counterexamples(condition, [*self.required, *within])
            served = [usual, *(region.conditions for region in self.regions)]
            left = (p for p in points if not any(self.space.all_hold(x, p) for x in served))
            if (point := next(left, None)) is None or point in tried:
                continue
            tried.add(point)
            try:
                region, inner = self._region_at(point)
            except _Refused as why:
                reasons.setdefault(root, str(why))
                continue
            self.regions.append(region)
            outer = [x for x in region.conditions if x not in inner]
            waiting += [(root, condition, within), *((root, x, outer) for x in inner)]
        return [replace(x, why=reasons.get(x.condition, "")) for x in branches]

    def shapes_at(self, point: Point) -> dict[int, list[int]]:
        values = self.space.values(point)
        return {x.leaf: [evaluate(n, values) for n in _shape(x.node)] for x in self.inputs}

    def _region_at(self, point: Point) -> tuple[Region, list[Condition]]:
        """Also returns those of its conditions that are open branches again."""
        other = self._trace_at(point)
        symbols, equal = self._relate(other)
        pins = {x.lhs: x.rhs for x in equal if x.lhs.is_Symbol and x.rhs.is_Integer}
        is_variant = not _are_same(self.first, pins, other, symbols)
        decisions = [x for x in other.decisions if x.condition.free_symbols <= symbols.keys()]
        branches = renamed([x for x in decisions if x.is_branch], symbols)
        firm, inner, _ = sort_decisions(branches, self.space)
        if is_variant:
            self._require_fit(other, pins, symbols)
            firm = assumptions_of(other, self.space.around(point, equal), symbols).needed
        elif not (other.state.harmless or set()) <= (self.first.state.harmless or set()):
            raise _Refused("the model then keeps other state")
        implied = {x.xreplace(pins) for x in self.required}
        own = [x.condition for x in (*firm, *inner) if x.condition not in implied]
        conditions = list(dict.fromkeys([*equal, *own]))
        if not self.space.all_hold(conditions, point):
            raise _Refused("no trace holds at that size")
        return Region(conditions, other, symbols, is_variant), [x.condition for x in inner]

    def _trace_at(self, point: Point) -> Captured:
        if len(self.traces) == MOST_TRACES:
            raise _Refused(f"the model has more than {MOST_TRACES} other paths for small sizes")
        shapes = self.shapes_at(point)
        try:
            other = self.first.traced_at(shapes)
        except CompileError as error:
            self.traces.append((shapes, None))
            raise _Refused(_first_line(error)) from None
        self.traces.append((shapes, other))
        return other

    def _relate(self, other: Captured) -> tuple[dict[Any, Any], list[Condition]]:
        """The formula for each symbol of the other trace, and the sizes that it has fixed."""
        theirs = _user_inputs(other.program)
        pairs = [
            pair
            for x in self.inputs
            for pair in zip(_shape(x.node), _shape(theirs[x.leaf]), strict=True)
        ]
        symbols = {its: own for own, its in reversed(pairs) if its.is_Symbol}
        if not all(its.free_symbols <= symbols.keys() for _, its in pairs):
            raise _Refused("no trace holds at that size")
        equal = (sympy.Eq(own, its.xreplace(symbols)) for own, its in pairs)
        return symbols, [x for x in dict.fromkeys(equal) if x is not sympy.true]

    def _require_fit(
        self, other: Captured, pins: Mapping[Any, Any], symbols: Mapping[Any, Any]
    ) -> None:
        """A variant shares the function's state, the types of its results and its arena."""
        if other.state != self.first.state:
            raise _Refused("the model then keeps other state")
        if _results(self.first.program, pins) != _results(other.program, symbols):
            raise _Refused("the model then returns other shapes")
        try:
            tensors = pytree.tree_leaves([x.meta.get("val") for x in other.core.graph.nodes])
        except CompileError as error:
            raise _Refused(_first_line(error)) from None
        extents = {n for x in tensors if torch.is_tensor(x) for n in map(_formula, x.shape)}
        for extent in (x for x in extents if x.free_symbols and x.free_symbols <= symbols.keys()):
            if not self.space.proves(sympy.Ge(extent.xreplace(symbols), 0)):
                raise _Refused("the model then makes a tensor that cannot exist at other sizes")


class _Refused(Exception):
    pass


def _first_line(error: CompileError) -> str:
    return str(error).partition("\n")[0].rstrip(":.")


def _formula(extent: Any) -> Any:
    return extent.node.expr if isinstance(extent, torch.SymInt) else sympy.Integer(extent)


def _shape(node: Node) -> list[Any]:
    return list(map(_formula, node.meta["val"].shape))


def _user_inputs(program: ExportedProgram) -> list[Node]:
    nodes = program.graph.find_nodes(op="placeholder")
    specs = program.graph_signature.input_specs
    return [x for x, spec in zip(nodes, specs, strict=True) if spec.kind is InputKind.USER_INPUT]


def _results(program: ExportedProgram, sizes: Mapping[Any, Any]) -> Hashable:
    def type_of(value: Any) -> Hashable:
        if not isinstance(value, Node):
            return repr(value)
        if not torch.is_tensor(value.meta["val"]):
            return value  # a number that is computed is no constant
        shape = (sympy.expand(extent.xreplace(sizes)) for extent in _shape(value))
        return value.meta["val"].dtype, *shape

    return str(program.call_spec.out_spec), *map(type_of, outputs_of(program.graph))


def _are_same(
    first: Captured, pins: Mapping[Any, Any], other: Captured, symbols: Mapping[Any, Any]
) -> bool:
    table: dict[Hashable, int] = {}

    def outcome(program: ExportedProgram, sizes: Mapping[Any, Any]) -> Hashable:
        specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}

        def constant_of(node: Node) -> Any:
            if node.op == "get_attr":
                return attrgetter(str(node.target))(program.graph_module)
            spec: Any = specs[node.name]
            is_constant = spec.kind is InputKind.CONSTANT_TENSOR
            return program.constants[spec.target] if is_constant else spec.target

        numbering = Numbering(constant_of, sizes, table)
        inputs = {node: n for n, node in enumerate(_user_inputs(program))}
        writes = numbering.add_call(program.graph.nodes, inputs)
        return writes, numbering.value(outputs_of(program.graph)), str(program.call_spec.out_spec)

    return outcome(first.program, pins) == outcome(other.program, symbols)
