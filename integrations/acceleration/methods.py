"""Methods that one instance has in place of those of its class, and copies without them."""

from types import MethodType
from typing import Any, TypeVar

import torch

from ...compiler.frontend.state.copying import Copier
from ...compiler.frontend.state.holders import OwnCode

Model = TypeVar("Model")


class Replacement:
    """Stands in the attributes of a module. To `inspect`, it has the signature of the method."""

    NAME: str

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self.own = vars(module).get(self.NAME)
        """The instance's own method, if it had one before."""

    @property
    def __wrapped__(self) -> Any:
        return self.own or MethodType(getattr(type(self.module), self.NAME), self.module)


def eager_copy(model: Model, shares_weights: bool) -> tuple[Model, list[torch.nn.Module]]:
    """A copy that runs in PyTorch, and its modules."""
    copier = Copier((), shares_weights, OwnCode())
    copy = copier.whole(model)
    for attributes in map(vars, copier.modules()):
        for name, method in list(attributes.items()):
            if isinstance(method, Replacement):
                del attributes[name]
                if method.own is not None:
                    attributes[name] = copier.whole(method.own)
    return copy, copier.modules()
