"""The model's own tensors: weights, which are constant, and states, which it writes."""

from collections.abc import Sequence
from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Graph, Node

from ....dialects import graph
from ....dialects.syntax import identifier
from ....lowering.compilation import Weights
from ....runtime.arrays import from_torch

STATE_WRITES = OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION


class StoredTensors:
    """Those of all the graphs of one model."""

    def __init__(self, programs: Sequence[ExportedProgram], weights: Weights) -> None:
        self._weights, self._written = weights, set[str | None]()
        self.tensors: dict[Node, Any] = {}
        self._names: dict[Node, str] = {}
        self._tied: dict[tuple[object, ...], graph.StoredOp] = {}
        self._by_key: dict[str, graph.StoredOp] = {}
        for program in programs:
            self._add(program)

    def _add(self, program: ExportedProgram) -> None:
        specs = program.graph_signature
        placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
        tensors = {**program.state_dict, **program.constants}
        names = {placeholders[s.arg.name]: s.target for s in specs.input_specs if s.target}
        self._names |= names
        self.tensors |= {node: tensors[name] for node, name in names.items()}
        self._written |= {s.target for s in specs.output_specs if s.kind in STATE_WRITES}

    def node(self, name: str, nodes: Graph) -> Node:
        return next(x for x in nodes.find_nodes(op="placeholder") if self._names.get(x) == name)

    def op(self, node: Node, part: str = "") -> graph.StoredOp:
        """Names for one tensor share one op. A complex one has a `real` and an `imag` part."""
        name, tensor = self._names[node], self.tensors[node]
        if part:
            return self._weights.add(f"{name}.{part}", from_torch(getattr(tensor, part)))
        memory = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if name in self._written:
            weight = self._weights.add(name, from_torch(tensor))
            state = graph.StateOp(weight.key.data, weight.result.type)
            state.result.name_hint = identifier(name)
            return self._by_key.setdefault(weight.key.data, state)
        if memory not in self._tied:
            weight = self._weights.add(name, from_torch(tensor))
            self._tied[memory] = self._by_key.setdefault(weight.key.data, weight)
        return self._tied[memory]
