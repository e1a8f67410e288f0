"""Drops the nodes that nothing needs, which may be of operators that could not be compiled."""

from typing import Any

from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols

from ..fx.core import graphs_in, number
from ..fx.layouts import formula_of
from ..torch_compat import schema_of


def erase_dead_nodes(graph: Graph, sizes: ShapeEnv | None) -> None:
    """Erases the nodes that have no users and no effect.

    A node that defines a data-dependent symbol has no users for it, and stays if the symbol is
    needed.
    """
    assert sizes is not None
    graphs, needed = list(graphs_in(graph)), set[Any]()

    def gives_a_needed_number(symbol: Any) -> bool:
        """Whether the symbol is used, or export has inferred a value that the call must check."""
        known = sizes.replace(symbol)
        return known in needed or not (known.is_Symbol and free_unbacked_symbols(known))

    for each in reversed(graphs):
        for node in reversed(each.nodes):
            schema = schema_of(node.target)
            is_effect = node.op in ("placeholder", "output") or (schema and not schema.returns)
            finds = any(map(gives_a_needed_number, node.meta.get("symbols", ())))
            if not (node.users or is_effect or finds):
                each.erase_node(node)
            elif node.target is number:
                needed |= getattr(formula_of(node.meta["val"]), "free_symbols", set())
