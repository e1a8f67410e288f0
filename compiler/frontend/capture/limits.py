"""The largest graphs and ranks that are compiled. docs/serving.md lists all limits."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import BuiltinFunctionType
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

from torch.fx import Graph, Node

from ....errors import CompileError

MOST_NODES, MOST_AXES = 30_000, 32
# With dynamic sizes, export traces the arithmetic behind each stride, and drops it at the end.
# That is some ten nodes for each one that stays.
_ARITHMETIC_PER_NODE = 30


class TooLarge(CompileError):
    pass


def check_size(graph: Graph, uncounted: int = 0) -> None:
    if len(graph.nodes) - uncounted > MOST_NODES:
        raise TooLarge(
            f"The model's graph has more than {MOST_NODES:,} nodes, which is the limit.\n"
            "Export unrolls a Python loop. Write it with torch.while_loop or scan, or compile its "
            "body and call that in the loop."
        )


@contextmanager
def tracing_no_further() -> Iterator[None]:
    """Export takes milliseconds for a node, and a model may loop for ever."""
    create_node, tracer = Graph.create_node, threading.current_thread()
    arithmetic = WeakKeyDictionary[Graph, int]()

    def counted(graph: Graph, *args: Any, **kwargs: Any) -> Node:
        node = create_node(graph, *args, **kwargs)
        if threading.current_thread() is tracer:
            arithmetic[graph] = arithmetic.get(graph, 0) + _is_on_sizes(node)
            check_size(graph, min(arithmetic[graph], _ARITHMETIC_PER_NODE * MOST_NODES))
        return node

    with patch.object(Graph, "create_node", counted):
        yield


def _is_on_sizes(node: Node) -> bool:
    name = getattr(node.target, "__name__", "")
    return isinstance(node.target, BuiltinFunctionType) or name.startswith("sym_")
