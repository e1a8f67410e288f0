"""A graph of core ATen operators that write nothing, as the decomposition leaves it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node


def number() -> None:
    """The target of a node that stands for the dynamic size or number in its `meta["val"]`."""


@dataclass(frozen=True)
class Stored:
    """A parameter, a buffer or a constant."""

    name: str
    tensor: torch.Tensor
    first_name: str
    """The tensor's canonical name: of its several names, the one that is the same in all traces."""


@dataclass(frozen=True)
class CoreGraph:
    """A decomposed graph, with its inputs, stored tensors, results and writes.

    Each node has a fake tensor in `meta["val"]`. A branch or a loop has its graph there.
    """

    graph: Graph
    inputs: Sequence[Node]
    """The placeholder for each leaf of the arguments."""
    stored: dict[Node, Stored]
    results: Sequence[Any]
    writes: dict[Node, Node]
    """The last value of each input and stored tensor that the model writes."""


def graphs_in(graph: Graph) -> Iterator[Graph]:
    """Yields the graph, and recursively the graphs of its branches and loops."""
    yield graph
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(inner := node.meta["val"], Graph):
            yield from graphs_in(inner)
