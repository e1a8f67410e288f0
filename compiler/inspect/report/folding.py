"""Groups the nodes of the graph by submodule, so that the page can fold each group into one box.

A folded graph must have no cycle. So a module whose results leave it and come back, as when it is
called twice, gets a group for each time.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from itertools import takewhile
from typing import Any, TypeAlias

from ....dialects.source import Source

# Beyond these, a graph, a list of layers and the kernels of one line start folded.
MOST_UNFOLDED_NODES, MOST_LISTED_LAYERS, MOST_LISTED_KERNELS = 24, 16, 8
_LINE = "line "

Path: TypeAlias = tuple[str, ...]
Tree: TypeAlias = list[int | dict[str, Any]]
"""The numbers of nodes, and groups with their own `items`. Each follows all that it reads."""


@dataclass(frozen=True)
class Node:
    number: int
    path: Path
    """The names in the path of its module."""
    reads: Sequence[int]


@dataclass(eq=False)
class _Part:
    nodes: list[Node] = field(default_factory=list)
    reads: dict[_Part, None] = field(default_factory=dict)


def module_tree(nodes: Sequence[Node]) -> Tree:
    """The tree of groups for nodes that each follow all that they read."""
    return _items(nodes, 0, len(nodes) // 2 if len(nodes) > MOST_UNFOLDED_NODES else 0)


def paths_of(sources: Sequence[Source]) -> list[Path]:
    """The path of each kernel's source. A line with many kernels is a group within its module."""
    counts = Counter((x.module, x.line) for x in sources)

    def path(source: Source) -> Path:
        names = tuple(filter(None, source.module.split(".")))
        is_crowded = counts[source.module, source.line] > MOST_LISTED_KERNELS
        return (*names, f"{_LINE}{source.line}") if is_crowded else names

    return list(map(path, sources))


def common_path(paths: Iterable[Path]) -> Path:
    levels = zip(*paths, strict=False)
    return tuple(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def _items(nodes: Sequence[Node], depth: int, most_folded: int) -> Tree:
    """A layer of more than `most_folded` nodes starts open, since it is most of the model."""
    parts, tree = _partition(nodes, depth), Tree()
    layers = sum(_is_layer(part.nodes[0].path, depth) for part in parts)
    for part in parts:
        path = common_path(node.path for node in part.nodes)
        is_repeated = layers > 1 and _is_layer(path, depth)
        if len(part.nodes) < (2 if is_repeated else 3):
            tree += (node.number for node in part.nodes)
            continue
        names = {x.path[len(path)] for x in part.nodes if _is_layer(x.path, len(path))}
        is_minor = is_repeated and len(part.nodes) <= most_folded
        is_long = len(names) > MOST_LISTED_LAYERS or path[-1].startswith(_LINE)
        group = {
            "module": ".".join(path),
            "layers": len(names),
            "folded": is_minor or (is_long and most_folded > 0),
            "items": _items(part.nodes, len(path), most_folded),
        }
        tree.append(group)
    return tree


def _is_layer(path: Path, depth: int) -> bool:
    """Whether the name at this depth is that of an entry in a `ModuleList` or a `Sequential`."""
    return len(path) > depth and path[depth].isdigit()


def _partition(nodes: Sequence[Node], depth: int) -> list[_Part]:
    """Splits nodes by their names at `depth`. One whose path ends before that stays alone."""
    part_of, latest = dict[int, _Part](), dict[Path, _Part]()
    for node in nodes:
        name = node.path[depth : depth + 1]
        reads = [part_of[number] for number in node.reads if number in part_of]
        part = latest.get(name) if name else None
        if part is None or _reaches([x for x in reads if x is not part], part):
            part = latest[name] = _Part()
        part.nodes.append(node)
        part.reads |= dict.fromkeys(x for x in reads if x is not part)
        part_of[node.number] = part
    return list(TopologicalSorter({x: x.reads for x in part_of.values()}).static_order())


def _reaches(starts: Sequence[_Part], goal: _Part) -> bool:
    """Whether one of `starts` reads `goal`, directly or not."""
    pending, seen = list(starts), set(starts)
    while pending and goal not in seen:
        new = pending.pop().reads.keys() - seen
        pending += new
        seen |= new
    return goal in seen
