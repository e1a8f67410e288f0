"""The graph that export is recording, as it is seen from inside the model's call."""

from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

from ....runtime.call.arrays import from_torch
from ..fx.calls import name_of
from ..fx.storage import owner_of, written_by
from ..torch_compat import pytree, without_modes


class Recording:
    def __init__(self) -> None:
        mode: Any = get_proxy_mode()
        self._tracer, self.graph = mode.tracer, mode.tracer.graph

    def node_of(self, value: Any) -> Any:
        """The node that computes a tensor. Anything else is returned as it is."""
        if not isinstance(value, torch.Tensor):
            return value
        traced: Any = get_proxy_slot(value, self._tracer, None)
        return value if traced is None else traced.proxy.node

    def constant_of(self, node: Node) -> Any:
        """What a `get_attr` node reads: a real tensor, or the graph of a branch or a loop."""
        if node.op == "placeholder":
            return node.target
        return attrgetter(str(node.target))(self._tracer.root)

    def constants_read(self, result: Any) -> set[int]:
        """The identities of the real tensors that operators have read, or that are returned."""
        read = map(self.constant_of, self.graph.find_nodes(op="get_attr"))
        return set(map(id, (*read, *pytree.tree_leaves(result))))

    def constants_written(self) -> list[torch.Tensor]:
        """The real tensors that operators have written in place, also through a view."""
        found: list[torch.Tensor] = []
        for target in (x for node in self.graph.nodes for x in written_by(node)):
            if (owner := owner_of(target)).op == "get_attr":
                constant, written = self.constant_of(owner), target.meta.get("val")
                if target is owner or _is_view(written, constant):  # `to` may have copied it
                    found.append(constant)
        return found

    def arrays_written(self) -> list[np.ndarray]:
        """The NumPy arrays written through `torch.from_numpy`, for which export records a copy."""
        owners = (owner_of(x) for node in self.graph.nodes for x in written_by(node))
        lifted = [x.args[0] for x in owners if name_of(x) == "aten.lift_fresh_copy"]
        with without_modes():
            return [from_torch(self.constant_of(x)) for x in lifted if x.op == "get_attr"]


def _is_view(fake: Any, real: torch.Tensor) -> bool:
    with without_modes():
        traced = fake.fake_mode.from_tensor(real, static_shapes=True)
        return fake.untyped_storage() is traced.untyped_storage()
