"""The largest graphs and ranks that are compiled. docs/serving.md lists all limits."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch.fx import Graph, Node

from ...errors import CompileError

MOST_NODES, MOST_AXES = 30_000, 32


class TooLarge(CompileError):
    pass


def check_size(graph: Graph) -> None:
    if len(graph.nodes) > MOST_NODES:
        raise TooLarge(
            f"The model's graph has more than {MOST_NODES:,} nodes, which is the limit.\n"
            "Export unrolls a Python loop. Write it with torch.while_loop or scan, or compile its "
            "body and call that in the loop."
        )


@contextmanager
def tracing_no_further() -> Iterator[None]:
    """Export takes milliseconds for a node, and a model may loop for ever."""
    create_node, tracer = Graph.create_node, threading.current_thread()

    def counted(graph: Graph, *args: Any, **kwargs: Any) -> Node:
        node = create_node(graph, *args, **kwargs)
        if threading.current_thread() is tracer:
            check_size(graph)
        return node

    with patch.object(Graph, "create_node", counted):
        yield
