"""Asks each operator of a graph what it does at sizes that the trace has not covered.

An operator asks about sizes mostly to choose strides, which compiled code does not have. The answer
matters if it changes a shape, as for `squeeze` and a slice, or an error, or what a write reaches.
No data is involved, so nothing can agree by chance.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch.fx import Node

from ....dialects.source import Source
from ..capture.captured import Captured
from ..fx.calls import SYMBOLIC, graph_modules
from ..fx.core import graphs_in
from ..fx.locations import source_of
from ..fx.storage import memory_of, telling_reshapes
from ..torch_compat import OpOverload, pytree
from .expressions import evaluate
from .space import Values

_FAILS = "then fails"


@dataclass(frozen=True)
class Objection:
    why: str
    source: Source
    fails_the_model: bool
    """Whether the model itself makes this call, and it raises an error."""


@dataclass(frozen=True)
class _Tensor:
    """A tensor's shape, strides and dtype. The numbers are formulas, or their values."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class _Call:
    operator: Any
    structure: pytree.TreeSpec
    operands: tuple[Any, ...]
    results: tuple[Any, ...]
    is_view: bool | None
    """Whether the result is a view of the operand, or None if no write depends on that."""


class Operators:
    def __init__(self, captured: Captured, example: Mapping[str, Any]) -> None:
        self._own = [x.graph for x in graph_modules(captured.program)]
        self._graphs, self._example = [*self._own, *graphs_in(captured.core.graph)], example
        self._known: dict[Hashable, str | None] = {}

    def objection(self, values: Values) -> Objection | None:
        """The first operator that behaves differently at these sizes than its node says."""
        with_little_data = replace(values, from_data=1)  # a count is often bounded by a size
        for call, node in self._calls.items():
            why = self._fault(call, with_little_data) and self._fault(call, values)
            # One that fails at the example too needs data, which these tensors lack.
            if why and not self._fault(call, self._example):
                return Objection(
                    why, source_of(node), why.endswith(_FAILS) and node.graph in self._own
                )
        return None

    @cached_property
    def _calls(self) -> dict[_Call, Node]:
        """The distinct operator calls that have dynamic sizes. Equal layers make equal calls."""
        calls: dict[_Call, Node] = {}
        for graph in self._graphs:
            telling = set(telling_reshapes(graph))
            for node in (x for x in graph.nodes if isinstance(x.target, OpOverload)):
                given = torch.fx.map_arg((node.args, node.kwargs), lambda x: x.meta.get("val"))
                operands, structure = pytree.tree_flatten(given)
                results = pytree.tree_leaves(node.meta.get("val"))
                is_view = memory_of(node) == memory_of(node.args[0]) if node in telling else None  # pyright: ignore[reportArgumentType]
                formulas = (tuple(map(_with_formulas, x)) for x in (operands, results))
                call = _Call(node.target, structure, *formulas, is_view)  # pyright: ignore
                if any(map(_is_dynamic, (*call.operands, *call.results))):
                    calls.setdefault(call, node)
        return calls

    def _fault(self, call: _Call, values: Mapping[str, Any]) -> str | None:
        try:
            operands, results = (
                tuple(_with_values(x, values) for x in part)
                for part in (call.operands, call.results)
            )
        except (ArithmeticError, ValueError):
            return f"a size of {call.operator} then has no value"
        key = _Call(call.operator, call.structure, operands, results, call.is_view)
        if key not in self._known:
            self._known[key] = _fault_of(key)
        return self._known[key]


def _fault_of(call: _Call) -> str | None:
    try:
        operands = list(map(_without_data, call.operands))
        args, kwargs = pytree.tree_unflatten(operands, call.structure)
        results = pytree.tree_leaves(call.operator(*args, **kwargs))
    except Exception:
        return f"{call.operator} {_FAILS}"
    if len(results) != len(call.results):
        return f"{call.operator} then gives {len(results)} result(s)"
    for result, promised in zip(results, call.results, strict=True):
        if isinstance(promised, _Tensor) and tuple(result.shape) != promised.shape:
            return f"{call.operator} then gives the shape {list(result.shape)}"
    if call.is_view is False and results[0].untyped_storage() is operands[0].untyped_storage():
        return f"{call.operator} then gives a view and not a copy, and the model writes to one"
    return None


def _with_formulas(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested:
        shape, strides = (tuple(map(_with_formulas, x)) for x in (value.shape, value.stride()))
        return _Tensor(shape, strides, value.dtype)
    return value.node.expr if isinstance(value, SYMBOLIC) else value


def _is_dynamic(value: Any) -> bool:
    parts = value.shape if isinstance(value, _Tensor) else [value]
    return any(getattr(part, "free_symbols", None) for part in parts)


def _with_values(value: Any, values: Mapping[str, Any]) -> Any:
    if isinstance(value, _Tensor):
        shape = tuple(_with_values(x, values) for x in value.shape)
        return _Tensor(shape, tuple(_with_values(x, values) for x in value.strides), value.dtype)
    return evaluate(value, values) if hasattr(value, "free_symbols") else value


def _without_data(value: Any) -> Any:
    if isinstance(value, _Tensor):
        strides = [max(stride, 0) for stride in value.strides]
        return torch.empty_strided(value.shape, strides, dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value
