"""The tensors among a model's arguments."""

from dataclasses import dataclass

from torch.fx import Node


@dataclass(frozen=True)
class TensorInput:
    name: str
    """As the user would write it: `input_ids`, `pair[0]` or `batch['mask']`."""
    node: Node
    leaf: int
    """Its position among all leaves of the arguments, constants included."""
