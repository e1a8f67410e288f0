"""Gives export's symbols, like `s41`, the names that the user chose, and finds their ranges."""

import ast
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import Dim
from torch.export.dynamic_shapes import _DerivedDim

from ...dialects import index
from ...dialects.graph import SizeRange
from ...dialects.index import Expr, Var
from ...dialects.syntax import size_name
from ...errors import CompileError
from .calls import Unsupported
from .capture import Captured
from .expressions import read_expression
from .inputs import TensorInput


@dataclass(frozen=True)
class _Axis:
    input: TensorInput
    position: int
    size: Any
    """A SymPy expression."""
    request: Any
    """What `dynamic_shapes` said about it."""


def _dynamic_axes(captured: Captured, inputs: Sequence[TensorInput]) -> Iterator[_Axis]:
    for input in inputs:
        requests = captured.requests[input.leaf] if captured.requests else {}
        for position, extent in enumerate(input.node.meta["val"].shape):
            if isinstance(extent, torch.SymInt):
                yield _Axis(input, position, extent.node.expr, requests.get(position))


def _least_asked(request: Any) -> int:
    return getattr(request, "min", None) or 1


class Sizes:
    """The ranges start at 2 or more, which is what export assumes. See size_one.py."""

    def __init__(self, captured: Captured, inputs: Sequence[TensorInput]) -> None:
        self.ranges: dict[str, SizeRange] = {}
        self.may_be_one: dict[str, bool] = {}
        self._program, self._inputs = captured.program, inputs
        self._name_of_symbol: dict[str, str] = {}
        self._name_of_label: dict[object, str] = {}
        self._examples: dict[str, tuple[int, str]] = {}

        axes = list(_dynamic_axes(captured, inputs))
        for axis in axes:
            self._name_as_asked(axis, captured.examples)
        for axis in axes:
            for symbol in axis.size.free_symbols:
                if str(symbol) not in self._name_of_symbol:
                    name = f"{axis.input.name}_axis{axis.position}"
                    self._declare(symbol, symbol, _least_asked(axis.request), name)

    def _name_as_asked(self, axis: _Axis, examples: list[Any] | None) -> None:
        if isinstance(axis.request, _DerivedDim) and len(axis.size.free_symbols) == 1:
            (symbol,), root = axis.size.free_symbols, axis.request.root
            self._declare(symbol, root.__name__, _least_asked(root))
        elif axis.size.is_Symbol and isinstance(axis.request, str | Dim) and examples:
            label = axis.request if isinstance(axis.request, str) else axis.request.__name__
            self._declare(axis.size, label, _least_asked(axis.request))
            extent = examples[axis.input.leaf].shape[axis.position]
            self._require_agreement(label, extent, axis.input.name)

    def _declare(
        self, symbol: Any, label: object, least_asked: int, name: str | None = None
    ) -> None:
        """Axes with one label are one size, and so are axes that export found to be equal."""
        known = self._name_of_symbol.get(str(symbol)) or self._name_of_label.get(label)
        if known is None:
            known = size_name(name or str(label))
            while known in self.ranges:
                known += "_"
            self.ranges[known], self.may_be_one[known] = SizeRange(known, 2, None), True
        self._name_of_symbol[str(symbol)] = known
        self._name_of_label.setdefault(label, known)

        size, bounds = self.ranges[known], self._program.range_constraints.get(symbol)
        if bounds is not None:
            most = min(size.most or math.inf, bounds.upper if bounds.upper < 2**62 else math.inf)
            least = max(size.least, int(bounds.lower))
            size = SizeRange(known, least, None if most == math.inf else int(most))
        self.ranges[known] = size
        self.may_be_one[known] &= size.least == 2 and least_asked <= 1

    def _require_agreement(self, label: str, extent: int, input: str) -> None:
        first, first_input = self._examples.setdefault(label, (extent, input))
        if first != extent:
            raise CompileError(
                f'The examples give "{label}" two sizes: {first} in {first_input} and {extent} in '
                f"{input}. Axes that may differ need different names."
            )

    def of(self, extent: int | torch.SymInt) -> Expr:
        if isinstance(extent, int):
            return Expr.of(extent)
        return self.read(str(extent.node.expr))

    def read(self, text: str) -> Expr:
        return read_expression(text, self._variable)

    def _variable(self, node: ast.expr) -> Expr:
        match node:
            case ast.Name(symbol) if symbol in self._name_of_symbol:
                return index.size(self._name_of_symbol[symbol])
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

    def guards(self) -> list[tuple[Expr, str]]:
        """The slack and the text of each condition that export assumed while tracing."""
        found: list[tuple[Expr, str]] = []
        for code in self._program._guards_code:
            if ".stride()" in code or ".storage_offset()" in code:
                continue  # every tensor is made dense
            text = re.sub(r"L\['(\w+)'\]", r"\1", code).replace(".size()", ".shape")
            try:
                slack = self.read(code)
            except Unsupported:
                raise CompileError(
                    f"The exported graph is right only if {text}, which Stepwell cannot check.\n"
                    "Compile those axes with static sizes."
                ) from None
            if not self._holds_in_range(slack):
                found.append((slack, text))
        return found

    def _holds_in_range(self, slack: Expr) -> bool:
        bounded = {
            Var(size.name, is_size=True): index.axis(size.name, size.most) + 1
            for size in self.ranges.values()
            if size.most is not None
        }
        return index.at_most(0, slack.substitute(bounded))
