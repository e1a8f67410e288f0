"""Runs a decomposed graph in PyTorch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node, map_arg

from ..fx.calls import SYMBOLIC, name_of
from ..fx.core import number
from ..fx.layouts import formula_of
from ..fx.storage import owner_of
from ..shapes.expressions import evaluate

aten: Any = torch.ops.aten

# Where a model quantises, the last bits of a sum can decide a whole step.
_ROUNDINGS = {"aten.round", "aten.round_to_grid"}
_NEAR_TIE = 2.0**-18


def run_graph(graph: Graph, operands: Mapping[Node, Any], noise: torch.Generator | None) -> Any:
    """Runs the graph in PyTorch and returns its outputs.

    With `noise`, each operator rounds differently, and an `empty` tensor holds other numbers.
    """
    with torch.autocast("cpu", enabled=False):  # the graph has the casts already
        return _Run(operands, noise, {}).run(graph, {})


@dataclass(frozen=True)
class _Run:
    operands: Mapping[Node, Any]
    noise: torch.Generator | None
    symbols: dict[str, Any]

    def run(self, graph: Graph, values: dict[Node, Any]) -> Any:
        readers = {node: len(node.users) for node in graph.nodes}
        for node in graph.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return args[0]
            if node not in values:
                values[node] = self._result(node, args, kwargs)
            if node.target is not number:
                self._learn(node.meta["val"], values[node])
            for operand in node.all_input_nodes:
                readers[operand] -= 1
                if not readers[operand]:
                    del values[operand]

    def _result(self, node: Node, args: Any, kwargs: Any) -> Any:
        example, target = node.meta["val"], node.target
        if node in self.operands:
            return self.operands[node]
        if isinstance(example, Graph):
            inputs = example.find_nodes(op="placeholder")
            return lambda *given: replace(self, symbols=dict(self.symbols)).run(
                example, dict(zip(inputs, given, strict=True))
            )
        if target is number:
            if isinstance(example, torch.SymBool) and self._unknown(example):
                return True  # it is asserted of a stride or an offset
            return self._number(example)
        if name_of(node).startswith("aten.as_strided"):
            return self._strided(node, *args)
        if self.noise is not None and name_of(node) in _ROUNDINGS:
            args = self._off_its_ties(args[0]), *args[1:]
        # A real tensor can have other strides than its example, which a view may not fit.
        call: Any = torch.reshape if target is aten.view.default else target
        return self._with_noise(node, call(*args, **kwargs))

    def _unknown(self, number: Any) -> list[Any]:
        return [x for x in number.node.expr.free_symbols if x.name not in self.symbols]

    def _number(self, number: Any) -> Any:
        return evaluate(number.node.expr, self.symbols) if isinstance(number, SYMBOLIC) else number

    def _strided(self, node: Any, tensor: torch.Tensor, *args: Any) -> torch.Tensor:
        """Runs `as_strided` or its scatter, which address memory, in the example's layout."""
        example = node.args[0].meta["val"]
        strides, offset = list(map(self._number, example.stride())), example.storage_offset()
        if list(tensor.stride()) != strides:
            tensor = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
        scatters = name_of(node) == "aten.as_strided_scatter"
        others, given = args[: 2 + scatters], args[2 + scatters :]
        start = given[0] - self._number(offset) if given and given[0] is not None else 0
        if not scatters:
            return node.target(tensor, *others, start + tensor.storage_offset())
        result = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
        result.as_strided(others[1], others[2], start).copy_(others[0])
        return result

    def _learn(self, example: Any, value: Any) -> None:
        """Records the values of the symbols that first appear in `example`."""
        if isinstance(example, list | tuple) and isinstance(value, Sequence):
            for pair in zip(example, value, strict=False):
                self._learn(*pair)
        elif isinstance(example, torch.Tensor):
            self._learn(example.shape, value.shape)
        elif isinstance(example, SYMBOLIC):
            formula, new = formula_of(example), self._unknown(example)
            if len(new) == 1 and (formula.is_Symbol or isinstance(example, torch.SymBool)):
                self.symbols[new[0].name] = value
            elif len(new) == 1 and formula.is_polynomial():
                known = formula.subs(
                    {x: self.symbols[x.name] for x in formula.free_symbols - {*new}}
                )
                for root in sympy.solve(known - value)[-1:]:
                    self.symbols[new[0].name] = int(root)

    def _off_its_ties(self, tensor: torch.Tensor) -> torch.Tensor:
        """Moves the input of a rounding up or down, so that a near tie falls each way in turn."""
        assert self.noise is not None
        if not tensor.is_floating_point() or not tensor.numel():
            return tensor
        shift = _NEAR_TIE * tensor.nan_to_num(0, 0, 0).abs().max()
        return tensor + (shift if self.noise.initial_seed() % 2 else -shift)

    def _with_noise(self, node: Node, result: Any) -> Any:
        if self.noise is None or not isinstance(result, torch.Tensor):
            return result
        if "empty" in name_of(node):
            fillers = 0, math.nan if result.is_floating_point() else 1  # one differs without end
            return result.fill_(fillers[self.noise.initial_seed() % 2])
        if result.is_floating_point() and owner_of(node) is node and 0 not in result.stride():
            change = torch.randn(result.shape, generator=self.noise) * (result != result.round())
            # The operands that a sum cancels are larger than its result.
            size = result.abs() + result.nan_to_num(0, 0, 0).abs().mean() * ("mm" in name_of(node))
            result.add_((change * size * torch.finfo(result.dtype).eps).nan_to_num(0, 0, 0))
        return result
