"""Methods that one module has in place of those of its class, as an accelerated one does."""

from types import MethodType
from typing import Any

import torch


class Replacement:
    """An instance attribute that overrides a module's method, with its signature for `inspect`.

    A `Copier` puts the method back, so that its copy runs in PyTorch.
    """

    NAME: str

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self.own = vars(module).get(self.NAME)
        """The instance's own method, if it had one before."""

    @property
    def __wrapped__(self) -> Any:
        return self.own or MethodType(getattr(type(self.module), self.NAME), self.module)


def without_replacements(attributes: dict[str, Any]) -> dict[str, Any]:
    replaced = {name: x.own for name, x in attributes.items() if issubclass(type(x), Replacement)}
    gone = {name for name, own in replaced.items() if own is None}
    return {name: x for name, x in (attributes | replaced).items() if name not in gone}
