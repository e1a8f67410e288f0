"""The model's own tensors: weights, which are constant, and states, which it writes."""

from collections.abc import Sequence

from torch.fx import Node

from ....dialects import graph
from ....dialects.syntax import identifier
from ....lowering.compilation import Weights
from ....runtime.arrays import from_torch
from ..fx.core import CoreGraph


class StoredTensors:
    """Those of all the graphs of one model."""

    def __init__(self, graphs: Sequence[CoreGraph], weights: Weights) -> None:
        self._weights = weights
        self.tensors = {node: x for core in graphs for node, x in core.stored.items()}
        written = (node for core in graphs for node in core.writes if node in self.tensors)
        self._written = {self.tensors[node].name for node in written}
        self._tied: dict[tuple[object, ...], graph.StoredOp] = {}
        self._by_key: dict[str, graph.StoredOp] = {}

    def op(self, node: Node, part: str = "") -> graph.StoredOp:
        """Names for one tensor share one op. A complex one has a `real` and an `imag` part."""
        name, tensor = self.tensors[node].name, self.tensors[node].tensor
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
