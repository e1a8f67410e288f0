"""Finds out which axes of a call's tensors can be dynamic, and which of them go together.

The model is run in PyTorch with some axes resized. That only decides what is asked of the
compiler, which proves for itself at which sizes its graph holds.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch

# Examples of usual sizes are quick to trace, and are found in the cache after any first call.
_BATCH, _TOKENS = 2, 16

Shapes: TypeAlias = list[list[int]]


class Axis(NamedTuple):
    tensor: int
    position: int


Group: TypeAlias = list[Axis]


@dataclass(frozen=True)
class DynamicAxes:
    groups: list[Group]
    """The axes of each dynamic size."""
    shapes: Shapes
    """The shapes of the example inputs to compile with."""


def dynamic_axes(
    tensors: Sequence[torch.Tensor], names: Sequence[str], runs: Callable[[Shapes], bool]
) -> DynamicAxes:
    """Find the dynamic axes by resizing them. `runs` tells whether the model takes some shapes."""
    shapes, groups = [list(x.shape) for x in tensors], list[Group]()

    def resized(group: Group, extent: int) -> Shapes:
        return [
            [extent if (n, position) in group else old for position, old in enumerate(shape)]
            for n, shape in enumerate(shapes)
        ]

    def is_dynamic(group: Group) -> bool:
        """Whether the model runs with `group` resized. The example gets the usual size if valid."""
        extent = shapes[group[0].tensor][group[0].position]
        usual = _usual_extent(group, tensors, extent)
        others = dict.fromkeys([usual, extent + 1, 2 * extent, extent // 2])
        taken = next((n for n in others if n not in (0, extent) and runs(resized(group, n))), None)
        if taken == usual:
            shapes[:] = resized(group, usual)
        return taken is not None

    for alike in _alike(shapes):
        positions = sorted({axis.position for axis in alike})
        parts = [[axis for axis in alike if axis.position == n] for n in positions]
        groups += (found := list(filter(is_dynamic, parts)))
        # The axes of a square matrix change only together.
        if len(rest := [x for x in parts if x not in found]) > 1:
            groups += filter(is_dynamic, [sum(rest, Group())])

    for group in list(groups):
        for part in _parts(group, names):
            extent = shapes[part[0].tensor][part[0].position]
            if part != group and extent > 1 and runs(resized(part, extent + 1)):
                group[:] = [axis for axis in group if axis not in part]
                groups.append(part)
    return DynamicAxes(groups, shapes)


def _alike(shapes: Shapes) -> list[Group]:
    """The axes, grouped by extent. Batch axes come first, as a small batch makes all runs quick."""
    axes = [Axis(n, position) for n, shape in enumerate(shapes) for position in range(len(shape))]
    by_extent: dict[int, Group] = {}
    for axis in sorted(axes, key=lambda axis: axis.position):
        by_extent.setdefault(shapes[axis.tensor][axis.position], []).append(axis)
    return list(by_extent.values())


def _usual_extent(group: Group, tensors: Sequence[torch.Tensor], extent: int) -> int:
    if group[0].position == 0:
        return _BATCH
    if not all(tensors[axis.tensor].is_floating_point() for axis in group):
        return _TOKENS
    return 1 << max(extent - 1, 1).bit_length()


def _parts(group: Group, names: Sequence[str]) -> Iterator[Group]:
    """Split `group` by tensor, since the extents of two tensors may be equal by chance.

    Models pad or ignore a mask of another size, so a mask stays with the tensor before it.
    """
    part = Group()
    for axis in sorted(group):
        if part and axis.tensor != part[-1].tensor and not names[axis.tensor].endswith("mask"):
            yield part
            part = Group()
        part.append(axis)
    yield part


def name_of(group: Group, tensors: Sequence[torch.Tensor], taken: Sequence[str]) -> str:
    """A new name for the dynamic size of `group`, for the IR and for errors, such as `batch`."""
    first = min(group, key=lambda axis: axis.position)
    is_picture = tensors[first.tensor].ndim == 4 and first.position > 1
    name = ("height", "width")[first.position - 2] if is_picture else "length"
    name = "batch" if first.position == 0 else name
    count = sum(other.rstrip("0123456789") == name for other in taken)
    return f"{name}{count + 1}" if count else name
