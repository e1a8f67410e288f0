"""The largest graphs and ranks that are compiled. docs/usage.md lists all limits."""

from contextlib import AbstractContextManager
from types import BuiltinFunctionType
from weakref import WeakKeyDictionary

from torch.fx import Graph, Node

from ....errors import CompileError
from ..torch_compat import nodes_observed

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


def tracing_no_further() -> AbstractContextManager[None]:
    """Aborts a trace once its graph exceeds the node limit.

    Export takes milliseconds for a node, and a model may loop for ever.
    """
    arithmetic = WeakKeyDictionary[Graph, int]()

    def observe(node: Node) -> None:
        count = arithmetic[node.graph] = arithmetic.get(node.graph, 0) + _is_on_sizes(node)
        check_size(node.graph, min(count, _ARITHMETIC_PER_NODE * MOST_NODES))

    return nodes_observed(observe)


def _is_on_sizes(node: Node) -> bool:
    name = getattr(node.target, "__name__", "")
    return isinstance(node.target, BuiltinFunctionType) or name.startswith("sym_")
