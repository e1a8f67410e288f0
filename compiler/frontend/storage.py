"""Which tensor's memory a node is a view of."""

import operator
from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from .calls import name_of


def addressed_inputs(program: ExportedProgram) -> set[int]:
    """The leaves of the arguments on which the model itself calls `as_strided`."""
    calls = (node for node in program.graph.nodes if name_of(node).startswith("aten.as_strided"))
    owners = {owner_of(call.args[0]).name for call in calls}
    specs = (s for s in program.graph_signature.input_specs if s.kind is InputKind.USER_INPUT)
    return {leaf for leaf, spec in enumerate(specs) if spec.arg.name in owners}


def owner_of(node: Any) -> Any:
    while True:
        source = node.args[0] if node.target is operator.getitem else node
        if not getattr(source.target, "is_view", False):
            return node
        node = source.args[0]
