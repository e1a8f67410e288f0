"""Gives a graph's results the strides that they have in eager PyTorch, and the same shared memory.

The code after a graph break depends on both: it may take a view of a result, or write to one.
"""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ....errors import CompileError
from .layout import Layout, example_of, from_order, storage_of


@dataclass(frozen=True)
class _Result:
    base: int
    """The index of the result or of its base, in the arguments followed by the computed values."""
    layout: Layout | None = None
    """The result's layout, if it is a view of the base."""
    start: Any = 0


class Results:
    def __init__(self, graph: GraphModule, hints: Mapping[Any, int]) -> None:
        self.computed: list[tuple[Any, Sequence[int]]] = []
        """Each value that the compiled code returns, with the order of its axes."""
        self._hints, self._inputs = hints, graph.graph.find_nodes(op="placeholder")
        outputs: Any = graph.graph.output_node().args[0]
        self._sharing: dict[int | None, set[int]] = {}
        for node in outputs:
            self._sharing.setdefault(storage_of(node), set()).add(id(example_of(node)))
        self._places = {id(example_of(node)): n for n, node in enumerate(self._inputs)}
        self._results = list(map(self._plan, outputs))

    def rebuild(
        self, args: Sequence[Any], values: Sequence[Any], places: Mapping[Any, int]
    ) -> list[Any]:
        pairs = zip(values, self.computed, strict=True)
        bases = [*args, *(from_order(value, order) for value, (_, order) in pairs)]
        if all(result.layout is None for result in self._results):
            return [bases[result.base] for result in self._results]
        symbols = {symbol: args[n] for symbol, n in places.items()}
        with torch.no_grad():
            return [
                x.layout.view_of(bases[x.base], x.start, symbols) if x.layout else bases[x.base]
                for x in self._results
            ]

    def _plan(self, node: Any) -> _Result:
        if (storage := storage_of(node)) is None:
            return _Result(self._place(node))
        example, owner = example_of(node), _owner_of(node)
        is_input = owner.op == "placeholder"
        if example.grad_fn is not None or (example.requires_grad and not is_input):
            raise CompileError(
                "The results need gradients, and Stepwell compiles only inference.\n"
                "Call the model under torch.no_grad() or torch.inference_mode()."
            )
        is_alone = len(self._sharing[storage]) == 1 and not is_input
        if is_alone or example is example_of(owner) or id(example) in self._places:
            return _Result(self._place(node))
        layout, base = Layout.of(node), Layout.of(owner)
        if not layout.symbols <= self._hints.keys() or not (is_input or base.is_dense(self._hints)):
            raise CompileError(
                f"The result {node.name} shares memory with another tensor, in a way that depends "
                "on data or on unusual strides.\nReturn a .clone() of it."
            )
        return _Result(self._place(owner), layout, base.offset)

    def _place(self, node: Any) -> int:
        if (key := id(example_of(node))) not in self._places:
            self._places[key] = len(self._inputs) + len(self.computed)
            is_tensor = isinstance(node, Node) and storage_of(node) is not None
            self.computed.append((node, Layout.of(node).order(self._hints) if is_tensor else []))
        return self._places[key]


def _owner_of(view: Node) -> Node:
    """The node that owns the memory of `view`.

    It follows the graph's edges, since inputs that share memory in this call may not in the next.
    """
    while True:
        operands = view.all_input_nodes
        if view.target is operator.getitem and isinstance(example_of(operands[0]), tuple | list):
            operands = operands[0].all_input_nodes
        if not (shared := [x for x in operands if storage_of(x) == storage_of(view)]):
            return view
        view = shared[0]
