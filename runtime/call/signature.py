"""What a compiled function takes and returns, and the checks on a call's arguments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ...errors import InputError
from .trees import Leaf, Tree, leaves_of, tuple_of


@dataclass(frozen=True)
class Size:
    """A dynamic size, and its range with both ends included."""

    name: str
    least: int
    most: int | None
    limit: str = ""
    """A sentence for errors, on what in the model has narrowed the range."""

    def admits(self, value: int) -> bool:
        return self.least <= value and (self.most is None or value <= self.most)


@dataclass(frozen=True)
class DynamicAxis:
    """An axis whose extent is `scale * size + offset`."""

    size: Size
    scale: int = 1
    offset: int = 0

    def __str__(self) -> str:
        scale = f"{self.scale} * " if self.scale != 1 else ""
        offset = f" {'+' if self.offset > 0 else '-'} {abs(self.offset)}" if self.offset else ""
        return scale + self.size.name + offset


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype
    shape: tuple[int | DynamicAxis, ...]
    written: bool = False
    """Whether the model changes it in place."""
    addressed: bool = False
    """Whether the model calls `as_strided` on it, and so depends on how it lies in memory."""
    reshaped: bool = False
    """Whether the model writes through a `reshape` that copies unless this is contiguous."""
    subclass: str = ""
    """The name of the example's class, if it has a `__torch_function__` that changed no result."""

    @property
    def shape_text(self) -> str:
        return f"[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Output:
    dtype: np.dtype
    rank: int
    is_data_dependent: bool = False
    """Whether its shape depends on data."""


@dataclass(frozen=True)
class Signature:
    parameters: Mapping[str, Tree]
    positional: Sequence[str]
    """The parameters that may be passed by position, in order."""
    inputs: Sequence[Input]
    sizes: Sequence[Size]
    result: Tree
    outputs: Sequence[Output]

    @property
    def count_if_flat(self) -> int | None:
        """The number of arguments if they are all positional tensors, or None if not or if none."""
        are_tensors = all(isinstance(tree, Leaf) for tree in self.parameters.values())
        is_flat = are_tensors and list(self.positional) == list(self.parameters)
        return len(self.positional) if is_flat and self.positional else None

    @property
    def output_names(self) -> list[str]:
        """A flat name for each output: `logits`, `hidden_states_1`, `output_0` or `output`."""
        names: list[str] = []
        for path, leaf in leaves_of(self.result):
            if isinstance(leaf, Leaf):
                is_named = path and isinstance(path[0], str) and path[0]
                name = "_".join(map(str, path if is_named else ("output", *path)))
                while name in names:
                    name += "_"
                names.append(name)
        return names

    def flattened(self) -> "Signature":
        """This signature with the inputs as positional arguments, and a tuple of the outputs."""
        names = [str(n) for n in range(len(self.inputs))]
        result = tuple_of([Leaf()] * len(self.outputs))
        return replace(
            self, parameters=dict.fromkeys(names, Leaf()), positional=names, result=result
        )

    def spanning(self, others: Sequence["Signature"]) -> "Signature":
        """This signature, with each size range widened to include those of the other variants."""

        def widest(*sizes: Size) -> Size:
            ends = [size.most for size in sizes if size.most is not None]
            most = max(ends) if len(ends) == len(sizes) else None
            limits = " ".join(dict.fromkeys(size.limit for size in sizes if size.limit))
            return Size(sizes[0].name, min(size.least for size in sizes), most, limits)

        wide = dict(
            zip(self.sizes, map(widest, self.sizes, *(x.sizes for x in others)), strict=True)
        )

        def widened(*inputs: Input) -> Input:
            shape = (
                x if isinstance(x, int) else replace(x, size=wide[x.size]) for x in inputs[0].shape
            )
            return replace(inputs[0], shape=tuple(shape), written=any(x.written for x in inputs))

        inputs = list(map(widened, self.inputs, *(x.inputs for x in others)))
        return replace(self, inputs=inputs, sizes=list(wide.values()))

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Bind a call's arguments to `parameters`, by name."""
        given = dict(zip(self.positional, args, strict=False), **kwargs)
        if len(given) != len(args) + len(kwargs) or given.keys() != self.parameters.keys():
            raise InputError(self._wrong_arguments(args, kwargs))
        return given

    def leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Flatten a call's arguments into one value for each of `inputs`."""
        given, leaves = self.bind(args, kwargs), []
        for name, tree in self.parameters.items():
            tree.gather(given[name], name, leaves)
        return leaves

    def _wrong_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        by_position = self.positional[: len(args)]
        faults = {
            "Missing": [n for n in self.parameters if n not in by_position and n not in kwargs],
            "Not compiled in": [n for n in kwargs if n not in self.parameters],
            "Given twice": [n for n in kwargs if n in by_position],
        }
        details = [f"{fault}: {', '.join(names)}." for fault, names in faults.items() if names]
        if len(args) > len(self.positional):
            details.append(f"At most {len(self.positional)} can be passed by position.")
        return (
            f"Expected {len(self.parameters)} argument(s) ({', '.join(self.parameters)}), "
            f"but got {len(args) + len(kwargs)}. {' '.join(details)}\n"
            "Pass the arguments that the example had, or compile with another example."
        )

    @cached_property
    def _first_alike(self) -> list[int]:
        """For each input, the index of the first with the same declared shape.

        Many may be alike, since a model's layers may each take a cache.
        """
        first: dict[object, int] = {}
        return [first.setdefault(input.shape, n) for n, input in enumerate(self.inputs)]

    def solve(self, shapes: Sequence[tuple[int, ...]]) -> dict[Size, int]:
        """The value of each dynamic size, from the shapes of the inputs."""
        found: dict[Size, tuple[int, str]] = {}
        for n, alike in enumerate(self._first_alike):
            if alike != n and shapes[alike] == shapes[n]:
                continue
            input, shape = self.inputs[n], shapes[n]
            if len(shape) != len(input.shape):
                raise InputError(
                    f"{input.name} has rank {len(shape)} (shape {list(shape)}), "
                    f"but was compiled for rank {len(input.shape)} (shape {input.shape_text})."
                )
            for position, (axis, extent) in enumerate(zip(input.shape, shape, strict=True)):
                came = f"{input.name} has {extent} at axis {position}"
                if isinstance(axis, DynamicAxis):
                    came += f' ("{axis}")'
                    value = _size_from(axis, extent, came)
                    earlier, where = found.setdefault(axis.size, (value, came))
                    if value != earlier:
                        raise InputError(f"{came}, but {where}.\nThese sizes must agree.")
                elif extent != axis:
                    raise InputError(
                        f"{came}, but was compiled for {axis} (shape {input.shape_text}).\n"
                        "Pass that size, or name the axis in dynamic_shapes when you compile."
                    )
        return {size: found[size][0] for size in self.sizes}


def _size_from(axis: DynamicAxis, extent: int, came: str) -> int:
    size = axis.size
    value, remainder = divmod(extent - axis.offset, axis.scale)
    if remainder:
        raise InputError(f'{came}, which no whole "{size.name}" gives.')
    if size.admits(value):
        return value
    least = size.least * axis.scale + axis.offset
    span = (
        f"{least} or more"
        if size.most is None
        else f"{least} to {size.most * axis.scale + axis.offset}"
    )
    remedy = (
        "Pad the input, or compile for this size separately."
        if value < size.least
        else f'Shorten the input, or compile with a larger max for "{size.name}".'
    )
    limit = size.limit and f" {size.limit}"
    raise InputError(f"{came}, but was compiled for {span}.{limit}\n{remedy}")
