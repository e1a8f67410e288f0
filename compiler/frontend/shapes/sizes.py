"""Gives export's symbols, like `s41`, the names that the user chose, and finds their ranges."""

import ast
import copy
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import Dim

from ....dialects import index
from ....dialects.graph import SizeRange
from ....dialects.index import Expr, Var, equal
from ....dialects.syntax import size_name
from ....errors import CompileError
from ....runtime.call.signature import Size
from ..capture.captured import Captured
from ..capture.examples import asked_range, name_of_size
from ..fx.calls import Unsupported
from ..torch_compat import DerivedDim, saved_guards
from .expressions import as_python, parse, read_expression
from .inputs import TensorInput


@dataclass(frozen=True, eq=False)
class _Axis:
    input: TensorInput
    position: int
    size: Any
    """The size of the axis, as a SymPy expression."""
    request: Any
    """The `dynamic_shapes` entry for this axis."""

    @property
    def name(self) -> str:
        return f"{self.input.name}_axis{self.position}"

    def __str__(self) -> str:
        return f"Axis {self.position} of {self.input.name}"


def _dynamic_axes(captured: Captured, inputs: Sequence[TensorInput]) -> Iterator[_Axis]:
    for input in inputs:
        requests = captured.requests[input.leaf] if captured.requests else {}
        for position, extent in enumerate(input.node.meta["val"].shape):
            if isinstance(extent, torch.SymInt):
                yield _Axis(input, position, extent.node.expr, requests.get(position))


def as_affine(extent: Expr) -> tuple[Var, int, int] | None:
    """Splits an extent into `size * scale + offset` with a positive scale, or returns None."""
    match extent.terms:
        case (((Var() as size,), scale),) if scale > 0:
            return size, scale, 0
        case (((Var() as size,), scale), ((), offset)) if scale > 0:
            return size, scale, offset
    return None


def _label(request: Any) -> str | None:
    return request if isinstance(request, str) else getattr(request, "__name__", None)


class Sizes:
    """The named dynamic sizes of a graph's inputs, with their ranges and relations.

    The ranges are those that export has assumed, until served.py has worked out the true ones.
    """

    def __init__(self, captured: Captured, inputs: Sequence[TensorInput]) -> None:
        self.ranges: dict[str, SizeRange] = {}
        self.least_wanted: dict[str, int] = {}
        self.most_wanted: dict[str, float] = {}
        self.meanings: dict[str, Expr] = {}
        """The expression in named sizes for each of export's symbols."""
        self.own_sizes: dict[tuple[int, int], Expr] = {}
        """An extra size for each non-affine extent, such as `h // 2`, by leaf and axis.

        A call only checks its value.
        """
        self.relations: list[tuple[Expr, str]] = []
        """The slack and the message for each condition that ties one axis to others."""
        self._program, self._inputs = captured.program, inputs
        self._is_exported = captured.module is None
        self._name_of_label: dict[object, str] = {}
        self._declared: dict[str, tuple[int, float]] = {}
        self._examples: dict[str, tuple[int, str]] = {}

        axes = list(_dynamic_axes(captured, inputs))
        labels = {name_of_size(axis.request) for axis in axes}
        formulas = {axis: f for axis in axes if (f := _formula(axis.request, labels)) is not None}
        for axis in sorted(axes, key=lambda axis: isinstance(axis.request, DerivedDim)):
            if axis not in formulas:
                self._name_as_asked(axis, captured.examples)
        for axis in axes:
            for symbol in axis.size.free_symbols:
                if str(symbol) not in self.meanings:
                    self._declare(symbol, symbol, axis.request, axis.name)
        for axis in axes:
            self._relate(axis, formulas.get(axis), axes)
        # An axis like `n + 1` would outlive a size of 0, and the IR takes every size for positive.
        shifted = {
            x.name
            for axis in axes
            for x in self._extent(axis).variables
            if self._extent(axis).terms[-1][0] == ()
        }
        wanted = (name for name, least in self.least_wanted.items() if least == 0)
        self.may_be_empty = [] if self.relations else [x for x in wanted if x not in shifted]

    def _name_as_asked(self, axis: _Axis, examples: list[Any] | None) -> None:
        if isinstance(axis.request, DerivedDim) and len(axis.size.free_symbols) == 1:
            (symbol,), root = axis.size.free_symbols, axis.request.root
            if not axis.size.is_Symbol and str(self.meanings.get(str(symbol), "_")).isidentifier():
                self._declare(symbol, root.__name__, root)
            elif str(symbol) not in self.meanings:  # export was not told how it is derived
                self.meanings[str(symbol)] = axis.request.fn(
                    self._declare(None, root.__name__, root)
                )
                self._keep_in_range(symbol, axis)
        elif axis.size.is_Symbol and (label := _label(axis.request)) and examples:
            self._declare(axis.size, label, axis.request)
            extent = examples[axis.input.leaf].shape[axis.position]
            self._require_agreement(label, extent, axis.input.name)

    def _declare(self, symbol: Any, label: object, request: Any, name: str | None = None) -> Expr:
        """Declares the named size for a symbol, or narrows its range, and returns it.

        Axes with one label are one size, and so are axes that export found to be equal.
        """
        known = str(self.meanings.get(str(symbol), "")) or self._name_of_label.get(label)
        known = known or self._new_size(name or str(label), 2)
        self._name_of_label.setdefault(label, known)
        if symbol is not None:
            self.meanings[str(symbol)] = index.size(known)

        size, (least, most) = self.ranges[known], self._bounds(symbol)
        asked_least, asked_most = asked_range(request)
        if isinstance(request, Dim):
            self._declared[known] = asked_least, asked_most
        most = min(size.most or math.inf, most, asked_most)
        least = max(size.least, least, asked_least)
        self.ranges[known] = SizeRange(known, least, None if most == math.inf else int(most))
        # Without the model, there is no telling a higher start from one that its author chose.
        wanted = least if self._is_exported and least > 2 else asked_least
        self.least_wanted[known] = max(self.least_wanted.get(known, 0), wanted)
        wanted_most = most if self._is_exported else asked_most
        self.most_wanted[known] = min(self.most_wanted.get(known, math.inf), wanted_most)
        return index.size(known)

    def _new_size(self, name: str, least: int) -> str:
        name = size_name(name)
        while name in self.ranges:
            name += "_"
        self.ranges[name] = SizeRange(name, least, None)
        return name

    def _bounds(self, symbol: Any) -> tuple[int, float]:
        if (bounds := self._program.range_constraints.get(symbol)) is None:
            return 0, math.inf
        return int(bounds.lower), int(bounds.upper) if bounds.upper < 2**62 else math.inf

    def _keep_in_range(self, symbol: Any, axis: _Axis) -> None:
        extent, (least, most) = self.meanings[str(symbol)], self._bounds(symbol)
        if least > 2:
            self.relations.append((extent - least, f"{axis} needs {extent} >= {least}"))
        if most < math.inf:
            self.relations.append((int(most) - extent, f"{axis} needs {extent} <= {most}"))

    def _relate(self, axis: _Axis, formula: ast.expr | None, axes: Sequence[_Axis]) -> None:
        def labelled(name: ast.expr) -> Expr:
            if (label := ast.unparse(name)) in self._name_of_label:
                return index.size(self._name_of_label[label])
            return next(self._extent(other) for other in axes if other.request == label)

        extent = given = self._extent(axis)
        if extent.constant is None and as_affine(extent) is None:
            given = index.size(self._new_size(axis.name, 1))
            self.own_sizes[axis.input.leaf, axis.position] = given
        declared = [] if formula is None else [read_expression(formula, labelled)]
        if isinstance(axis.request, DerivedDim):
            declared = [axis.request.fn(labelled(ast.Name(axis.request.root.__name__)))]
        for expected in dict.fromkeys([extent, *declared]):
            if expected != given:
                label = f' ("{_label(axis.request)}")' if _label(axis.request) else ""
                self.relations.append(
                    (equal(given, expected), f"{axis}{label} needs {given} == {expected}")
                )

    def _extent(self, axis: _Axis) -> Expr:
        try:
            return self.of(axis.input.node.meta["val"].shape[axis.position])
        except Unsupported as what:
            raise CompileError(f"{axis} has {what}.\nGive it a static size.") from None

    def _require_agreement(self, label: str, extent: int, input: str) -> None:
        first, first_input = self._examples.setdefault(label, (extent, input))
        if first != extent:
            raise CompileError(
                f'The examples give "{label}" two sizes: {first} in {first_input} and {extent} in '
                f"{input}. Axes that may differ need different names."
            )

    def of_variant(self, symbols: Mapping[Any, Any], ranges: Mapping[str, SizeRange]) -> "Sizes":
        """A copy for a variant's trace, whose symbols are these formulas, with these ranges."""
        other = copy.copy(self)
        other.meanings = {str(symbol): self.of(formula) for symbol, formula in symbols.items()}
        other.ranges = self.ranges | dict(ranges)
        return other

    def require_declared_ranges(self, variants: Sequence[Sequence[Size]]) -> None:
        """Raises a `CompileError` unless the variants reach the bounds that each `Dim` declares."""
        for name, (asked_least, asked_most) in self._declared.items():
            served = [size for sizes in variants for size in sizes if size.name == name]
            least = min(size.least for size in served)
            most = max(math.inf if size.most is None else size.most for size in served)
            if least > asked_least > 2 or most < asked_most < math.inf:
                raise CompileError(
                    f'The model allows "{name}" only from {least} to {most}. '
                    f"{served[0].limit}".strip()
                    + "\nDeclare a range within that."
                )

    def of(self, extent: int | torch.SymInt) -> Expr:
        """Converts an extent to named sizes. It must be integer arithmetic on the inputs' sizes."""
        return read_expression(parse(as_python(extent)), self.variable)

    def variable(self, node: ast.expr) -> Expr:
        match node:
            case ast.Name(symbol) if symbol in self.meanings:
                return self.meanings[symbol]
            case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), ast.Constant(int(axis))):
                return self.of(self._input_at(ast.unparse(tensor)).node.meta["val"].shape[axis])
        raise Unsupported

    def _input_at(self, path: str) -> TensorInput:
        """The input that a guard calls `L['x']`, `L['args'][0]` or `L['kwargs']['x']`."""

        def words(text: str) -> list[str]:
            return re.findall(r"[^\W_]+", text)

        for wanted in (words(path)[1:], words(path.partition("]")[2])):
            matches = [input for input in self._inputs if words(input.name) == wanted]
            if len(matches) == 1:
                return matches[0]
        raise Unsupported

    def guards(self) -> Iterator[tuple[str, str]]:
        """The code and a readable text for each guard of a program that came exported."""
        for code in saved_guards(self._program) if self._is_exported else ():
            if ".stride()" not in code and ".storage_offset()" not in code:  # tensors are dense
                yield code, re.sub(r"L\['(\w+)'\]", r"\1", code).replace(".size()", ".shape")

    def holds_in_range(self, slack: Expr) -> bool:
        bounded = {
            Var(size.name, is_size=True): index.axis(size.name, size.most) + 1
            for size in self.ranges.values()
            if size.most
        }
        return index.at_most(0, slack.substitute(bounded))


def _formula(request: Any, labels: set[str | None]) -> ast.expr | None:
    """Parses a request like "batch * seq", if it is arithmetic on the other axes' names."""

    def known(node: ast.expr) -> Expr:
        if not isinstance(node, ast.Name) or node.id not in labels:
            raise Unsupported
        return index.size(node.id)

    try:
        is_formula = isinstance(request, str) and not request.isidentifier()
        return (
            parse(request)
            if is_formula and read_expression(parse(request), known).variables
            else None
        )
    except Unsupported:
        return None
