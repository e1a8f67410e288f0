"""Models of any number of nodes, in forms that tempt a compiler to take more than linear time."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn


def chain(x: Tensor, nodes: int) -> Tensor:
    """Element-wise operators, each with a constant of its own, so that no two kernels are equal."""
    for n in range(nodes // 4):
        x = torch.tanh(x * (1.1 + n / nodes) + n % 7 / 10).neg()
    return x


def diamonds(x: Tensor, nodes: int) -> Tensor:
    """Each value is read twice, at two places. Fusing them all would double the work each time."""
    for _ in range(nodes // 4):
        x = torch.add(x, x.t() * 0.25, alpha=-1).sin()
    return x


def views(x: Tensor, nodes: int) -> Tensor:
    """Each reshape nests the index of the one before in a division and a remainder."""
    for _ in range(nodes // 4):
        x = x.view(9, 64).t().contiguous().view(24, 24)
    return x


def fan(x: Tensor, nodes: int) -> Tensor:
    """All the branches are alive at once."""
    parts = [x]
    for _ in range(nodes // 2):
        parts.append(parts[-1].sin() + x)
    return torch.cat(parts)


def writes(x: Tensor, nodes: int) -> Tensor:
    x = x.clone()
    for n in range(nodes // 10):
        x[n % 24] = x[(n + 5) % 24].cos()
    return x


class Layers(nn.Module):
    """A residual network, with weights of its own in each layer."""

    def __init__(self, nodes: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(24), nn.Linear(24, 24), nn.GELU()) for _ in range(nodes // 9)
        )

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = x + layer(x)
        return x


class Repeated(nn.Module):
    def __init__(self, function: Callable[[Tensor, int], Tensor], nodes: int) -> None:
        super().__init__()
        self.function, self.nodes = function, nodes

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, self.nodes)


FORMS: dict[str, Callable[[int], nn.Module]] = {
    **{f.__name__: partial(Repeated, f) for f in (chain, diamonds, views, fan, writes)},
    "layers": Layers,
}


def example() -> Tensor:
    return torch.randn(24, 24)
