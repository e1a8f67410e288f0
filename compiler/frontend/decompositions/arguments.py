"""The placeholders of the decomposed graph: the model's inputs, and the tensors that it holds."""

from collections.abc import Hashable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec
from torch.fx import Node

from ....errors import CompileError
from ..fx.core import Stored
from ..fx.storage import SHARES_MEMORY, is_wrapper, overlap, place_of
from ..torch_compat import FakeTensor
from .functional import FunctionalGraph, Tensor, Value
from .wrappers import Wrapper


class Arguments:
    def __init__(self, program: ExportedProgram, f: FunctionalGraph) -> None:
        self._f, self._real = f, {**program.state_dict, **program.constants}
        tensors = ((name, x) for name, x in reversed(self._real.items()) if torch.is_tensor(x))
        self._first_names = {place_of(x): name for name, x in tensors}
        self._tied: dict[Hashable, Value] = {}
        self.inputs: list[Node] = []
        self.stored: dict[Node, Stored] = {}

        placeholders = program.graph.find_nodes(op="placeholder")
        pairs = list(zip(program.graph_signature.input_specs, placeholders, strict=True))
        # Of several names for one tensor, the one that the graph reads names the node.
        for spec, node in (x for x in pairs if x[0].target and x[1].users):
            self._argument(spec, node)
        self.given = {x.target or x.arg.name: self._argument(x, node) for x, node in pairs}
        """The value to pass for each placeholder of the exported graph, by name."""
        tensors = (x for x in self.given.values() if isinstance(x, Tensor))
        self._first = {x: (x.value, x.value.node) for x in tensors}

    def writes(self) -> dict[Node, Node]:
        """The last value of each placeholder that has been written."""
        if any(x.value.example is not value.example for x, (value, _) in self._first.items()):
            raise CompileError(
                "The model changes the shape or the strides of an input or of its own state.\n"
                "Use the operator that has no underscore at its end."
            )
        return {node: value.node for value, node in self._first.values() if value.version}

    def refuse_shared_memory(self, writes: dict[Node, Node]) -> None:
        used = [x for node, x in self.stored.items() if node.users or node in writes]
        for written in (self.stored[node] for node in writes if node in self.stored):
            if any(x is not written and overlap(written.tensor, x.tensor) for x in used):
                raise CompileError(SHARES_MEMORY)

    def _argument(self, spec: InputSpec, node: Node) -> Any:
        if spec.kind is not InputKind.USER_INPUT:
            return spec.target and self._held(
                spec.target, self._real[spec.target], node.meta["val"]
            )
        self.inputs.append(self._f.add("placeholder", node.name, (), {}, node.meta["val"]))
        return self._f.tensors_of(self.inputs[-1])

    def _held(self, name: str, real: Any, example: Any) -> Any:
        def inner(part: str) -> Any:
            return self._held(f"{name}.{part}", getattr(real, part), getattr(example, part))

        if not torch.is_tensor(real):
            return None  # an object of a custom class, whose operators are unsupported
        if is_wrapper(real) and isinstance(example, FakeTensor):  # a .pt2 file drops its class
            example = example.fake_mode.from_tensor(real, static_shapes=True)
        if not isinstance(example, FakeTensor):
            return Wrapper.of(example, inner)
        if (place := place_of(real)) not in self._tied:
            node = self._f.add("placeholder", name, (), {}, example)
            self.stored[node] = Stored(name, real, self._first_names.get(place, name))
            self._tied[place] = Value(example, node, requires_grad=example.requires_grad)
        return Tensor(self._tied[place])
