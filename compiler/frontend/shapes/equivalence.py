"""Whether two traces of a model, at different sizes, have recorded the same computation."""

from collections.abc import Hashable, Mapping
from operator import attrgetter
from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ..fx.calls import outputs_of, user_inputs
from ..fx.numbering import Numbering


def are_same(*traces: tuple[ExportedProgram, Mapping[Any, Any]]) -> bool:
    """Whether the traces compute the same. Each maps its symbols to formulas in shared terms."""
    table: dict[Hashable, int] = {}

    def outcome(program: ExportedProgram, sizes: Mapping[Any, Any]) -> Hashable:
        specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}

        def constant_of(node: Node) -> Any:
            if node.op == "get_attr":
                return attrgetter(str(node.target))(program.graph_module)
            spec: Any = specs[node.name]
            is_constant = spec.kind is InputKind.CONSTANT_TENSOR
            return program.constants[spec.target] if is_constant else spec.target

        numbering = Numbering(constant_of, sizes, table)
        inputs = {node: n for n, node in enumerate(user_inputs(program))}
        writes = numbering.add_call(program.graph.nodes, inputs)
        results = outputs_of(program.graph)
        shapes = [numbering.type(x) for x in results if isinstance(x, Node)]
        structure = str(program.call_spec.out_spec)
        return writes, numbering.value(results), *shapes, structure, _least_from_data(program)

    return len({outcome(*trace) for trace in traces}) == 1


def _least_from_data(program: ExportedProgram) -> Hashable:
    """The lower bounds above 1 on data-dependent sizes.

    The graph asserts these, and export may have derived them from the inputs' sizes.
    """
    ranges = program.range_constraints.items()
    return frozenset(x.lower for size, x in ranges if free_unbacked_symbols(size) and x.lower > 1)
