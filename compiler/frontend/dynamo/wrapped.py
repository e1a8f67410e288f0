"""Results that wrap other tensors, as where a graph break falls inside torchao's code."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ..fx.storage import is_wrapper
from ..torch_compat import pytree
from .layout import example_of, expression_of, value_of


class WrappedResults:
    def __init__(self, graph: GraphModule) -> None:
        """Makes the graph return the inner tensors in the place of each such result."""
        output: Any = graph.graph.output_node()
        self._examples = list(map(example_of, output.args[0]))
        self._has_any = any(map(is_wrapper, self._examples))
        if self._has_any:
            with graph.graph.inserting_before(output):
                output.args = (tuple(x for node in output.args[0] for x in _plain_nodes(node)),)

    def rebuild(self, results: list[Any], args: Sequence[Any], places: Mapping[Any, int]) -> Any:
        if not self._has_any:
            return results
        given, symbols = iter(results), {symbol: args[n] for symbol, n in places.items()}

        def rebuilt(example: Any) -> Any:
            if not is_wrapper(example):
                return next(given)
            names, context = example.__tensor_flatten__()
            inner = {name: rebuilt(getattr(example, name)) for name in names}
            facts = context, tuple(example.shape), example.stride()
            known = pytree.tree_map_only(
                torch.SymInt, lambda x: value_of(expression_of(x), symbols), facts
            )
            return type(example).__tensor_unflatten__(inner, *known)

        return list(map(rebuilt, self._examples))


def _plain_nodes(node: Any) -> Iterator[Node]:
    if not is_wrapper(example := example_of(node)):
        yield node
        return
    for name in example.__tensor_flatten__()[0]:
        inner = node.graph.call_function(getattr, (node, name))
        inner.meta["example_value"] = getattr(example, name)
        yield from _plain_nodes(inner)
