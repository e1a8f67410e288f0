"""The model's own tensors: weights, which are constant, and states, which it writes."""

from collections.abc import Sequence

import numpy as np
from torch.fx import Node

from ....dialects import graph
from ....dialects.syntax import identifier
from ....lowering.compilation import Weights
from ....runtime.call.arrays import from_torch
from ..fx.core import CoreGraph


class StoredTensors:
    def __init__(self, core: CoreGraph, variants: Sequence[CoreGraph], weights: Weights) -> None:
        """A tensor that any of the `variants` writes is state in all of them."""
        self.tensors, self._weights = core.stored, weights
        self._written = {
            x.stored[node].first_name for x in variants for node in x.writes if node in x.stored
        }
        self._tied: dict[tuple[object, ...], graph.StoredOp] = {}
        self._by_key: dict[str, graph.StoredOp] = {}

    def op(self, node: Node, part: str = "") -> graph.StoredOp:
        """The op for a stored tensor, or for the `real` or the `imag` part of a complex one.

        All names for one tensor share one op.
        """
        name, tensor = self.tensors[node].name, self.tensors[node].tensor
        if part:
            return self._weights.add(f"{name}.{part}", from_torch(getattr(tensor, part)))
        memory = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if (first_name := self.tensors[node].first_name) in self._written:
            return self.state(first_name, from_torch(tensor))
        if memory not in self._tied:
            weight = self._weights.add(name, from_torch(tensor))
            self._tied[memory] = self._by_key.setdefault(weight.key.data, weight)
        return self._tied[memory]

    def state(self, name: str, first_value: np.ndarray) -> graph.StoredOp:
        weight = self._weights.add(name, first_value)
        state = graph.StateOp(weight.key.data, weight.result.type)
        state.result.name_hint = identifier(name)
        return self._by_key.setdefault(weight.key.data, state)
