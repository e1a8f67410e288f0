"""The model's own tensors: weights, which are constant, and states, which it writes."""

from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from ...dialects import graph
from ...dialects.syntax import identifier
from ...lowering.compilation import Weights
from ...runtime.arrays import from_torch

STATE_WRITES = OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION


class StoredTensors:
    def __init__(self, program: ExportedProgram, weights: Weights) -> None:
        specs, self._weights = program.graph_signature, weights
        placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
        tensors = {**program.state_dict, **program.constants}
        self.nodes = {s.target: placeholders[s.arg.name] for s in specs.input_specs if s.target}
        self.tensors = {node: tensors[name] for name, node in self.nodes.items()}
        self._names = {node: name for name, node in self.nodes.items()}
        self._written = [s.target for s in specs.output_specs if s.kind in STATE_WRITES]
        self._tied: dict[tuple[object, ...], graph.StoredOp] = {}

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
            return state
        if memory not in self._tied:
            self._tied[memory] = self._weights.add(name, from_torch(tensor))
        return self._tied[memory]
