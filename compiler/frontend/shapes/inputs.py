"""The tensors among a model's arguments."""

from dataclasses import dataclass

from torch.fx import Node


@dataclass(frozen=True)
class TensorInput:
    name: str
    """The input's name as the user would write it: `input_ids`, `pair[0]` or `batch['mask']`."""
    node: Node
    leaf: int
    """The input's position among all leaves of the arguments, constants included."""
