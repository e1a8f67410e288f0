"""Puts the example inputs and `dynamic_shapes` into the form that torch.export needs."""

import inspect
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.export import Dim

from ....errors import CompileError
from ....runtime.call.arrays import is_laid_out_plainly
from ..torch_compat import DerivedDim, assume, map_dynamic_shapes, pytree
from .records import as_records, shapes_for_records

# For one tensor: axis -> a string, a Dim or one of Dim's hints.
AxisRequests: TypeAlias = dict[int, Any]
_HOW = 'Give one entry for each input, with None for a static one, as in [{0: "batch"}, None].'


@dataclass(frozen=True)
class Examples:
    leaves: list[Any]
    structure: pytree.TreeSpec
    requests: list[AxisRequests]
    """The `dynamic_shapes` entry of each leaf."""
    dynamic_shapes: Any
    views: set[int]
    """The indices of the leaves that came with strides or a storage offset of their own."""

    @property
    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The `(args, kwargs)` for export, with `Record`s in place of the user's containers."""
        return pytree.tree_unflatten(self.leaves, self.structure)

    @property
    def may_be_static(self) -> bool:
        return any(getattr(dim, "type", None) is Dim.AUTO.type for _, _, dim in self._axes())

    def without_size_one(self) -> "Examples":
        """The examples with dynamic axes of size 0 or 1 lengthened: export specialises those."""
        ones = {_root(leaf, axis, dim) for leaf, axis, dim in self._axes() if leaf.shape[axis] <= 1}
        return self._grown(ones, 1) if ones else self

    def longer(self, steps: int, positions: Container[int] | None = None) -> "Examples":
        """The examples with each dynamic size lengthened by `steps`.

        With `positions`, only the sizes that some input has at one of those axes are lengthened.
        """
        axes = (x for x in self._axes() if positions is None or x[1] in positions)
        roots = {_root(leaf, axis, dim) for leaf, axis, dim in axes}
        return self._grown(roots, steps)

    def with_distinct(self, names: Sequence[object]) -> "Examples":
        """The examples with each of the named sizes lengthened by a different amount."""
        return self._grown(set(names), 1).with_distinct(names[1:]) if names else self

    def resized_to(self, shapes: Mapping[int, Sequence[int]]) -> "Examples":
        """The examples with these shapes for some leaves.

        Export may then specialise a dynamic size, and always specialises a size of 1.
        """
        leaves = [resized(x, shapes[n]) if n in shapes else x for n, x in enumerate(self.leaves)]
        loose = pytree.tree_map(lambda x: Dim.AUTO if _is_dynamic(x) else x, self.dynamic_shapes)
        return replace(self, leaves=leaves, dynamic_shapes=loose)

    def with_ranges_left_open(self) -> "Examples":
        """The examples with each `Dim` replaced by `Dim.DYNAMIC`, which declares no range.

        Export refuses a declared range unless it can prove its own assumptions all over it.
        """
        shapes = pytree.tree_map_only(Dim, lambda _: Dim.DYNAMIC, self.dynamic_shapes)
        return replace(self, dynamic_shapes=shapes)

    def tie_named_axes(self, traced: Sequence[Any]) -> None:
        """Gives the axes of one name one symbol, so that layers with their own inputs are equal."""
        first: dict[tuple[str, int], Any] = {}
        for example, leaf, axes in zip(self.leaves, traced, self.requests, strict=True):
            for axis, name in (x for x in axes.items() if isinstance(x[1], str)):
                size = first.setdefault((name, example.shape[axis]), own := leaf.shape[axis])
                if size is not own:
                    assume(own == size)

    def _axes(self) -> Iterator[tuple[torch.Tensor, int, Any]]:
        for leaf, axes in zip(self.leaves, self.requests, strict=True):
            yield from ((leaf, axis, dim) for axis, dim in axes.items() if _is_dynamic(dim))

    def _grown(self, roots: set[object], steps: int) -> "Examples":
        shapes = {id(leaf): list(leaf.shape) for leaf, _, _ in self._axes()}
        for leaf, axis, dim in (x for x in self._axes() if _root(*x) in roots):
            scale = dim.fn(1) - dim.fn(0) if isinstance(dim, DerivedDim) else 1
            (least, most), old = asked_range(dim), leaf.shape[axis]
            new = np.clip(max(old, 1) + steps * scale, min(max(least, 1), old or 1), max(most, old))
            shapes[id(leaf)][axis] = int(new)
        leaves = [resized(x, shapes[id(x)]) if id(x) in shapes else x for x in self.leaves]
        return replace(self, leaves=leaves)


def asked_range(request: Any) -> tuple[int, float]:
    least, most = getattr(request, "min", None), getattr(request, "max", None)
    return 1 if least is None else int(least), int(
        most
    ) if most is not None and most < 2**62 else math.inf


def resized(example: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The example truncated or cyclically repeated to `shape`. An empty one becomes zeros."""
    for axis, (old, new) in enumerate(zip(example.shape, shape, strict=True)):
        if old and new != old:
            example = example.index_select(axis, torch.arange(new) % old)
    return example if example.shape == tuple(shape) else example.new_zeros(shape)


def _is_dynamic(request: Any) -> bool:
    kind = getattr(request, "type", None)
    return isinstance(request, str | Dim) or kind in (Dim.DYNAMIC.type, Dim.AUTO.type)


def _root(leaf: torch.Tensor, axis: int, request: Any) -> object:
    """A key that is equal for axes whose sizes are tied by `dynamic_shapes`."""
    return name_of_size(request) or (id(leaf), axis)


def name_of_size(request: Any) -> str | None:
    if isinstance(request, Dim):
        return getattr(request, "root", request).__name__
    return request if isinstance(request, str) else None


def positional(args: Any) -> tuple[Any, ...]:
    """The positional examples as a tuple. A single example may be given without one."""
    return tuple(args) if isinstance(args, tuple | list) else (args,)


def prepare_examples(
    module: torch.nn.Module, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> Examples:
    if isinstance(args, Mapping) or not isinstance(kwargs, Mapping | None):
        raise CompileError("Give positional examples as a tuple in args, and named ones in kwargs.")
    given = as_records((positional(args), dict(kwargs or {})))
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, *given)
    args, kwargs = examples = pytree.tree_map(own_copy, given)
    try:
        bound = inspect.signature(module.forward).bind(*args, **examples[1])
    except TypeError as error:
        raise CompileError(
            f"The example inputs do not fit the model: {error}. "
            "Pass them as in compile(model, (x,)) or compile(model, kwargs=inputs)."
        ) from None

    requests: dict[int, AxisRequests] = {}
    if isinstance(dynamic_shapes, dict | tuple | list):
        dynamic_shapes = _read_requests(*_by_name(bound, dynamic_shapes), requests)
    elif not isinstance(dynamic_shapes, torch.export.AdditionalInputs | None):
        raise CompileError(f"dynamic_shapes cannot be a {type(dynamic_shapes).__name__}. {_HOW}")
    leaves, structure = pytree.tree_flatten(examples)
    arrays = ((n, x) for n, x in enumerate(pytree.tree_leaves(given)) if torch.is_tensor(leaves[n]))
    views = {n for n, array in arrays if not is_laid_out_plainly(array)}
    return Examples(
        leaves, structure, [requests.get(id(x), {}) for x in leaves], dynamic_shapes, views
    )


def own_copy(leaf: Any) -> Any:
    """A contiguous copy of an example tensor or array. Any other leaf is returned as it is.

    Export would take one tensor passed twice for a single input, and would record strides.
    """
    if isinstance(leaf, np.ndarray | np.generic):
        try:
            return torch.from_numpy(np.array(leaf, order="C"))
        except (TypeError, ValueError):
            raise CompileError(
                f"An example input has the dtype {leaf.dtype}, which PyTorch lacks."
            ) from None
    if not isinstance(leaf, torch.Tensor):
        return leaf
    if not leaf.is_cpu or leaf.layout is not torch.strided:
        raise CompileError(
            "Example inputs must be dense tensors on the CPU. Use .cpu() or .to_dense()."
        )
    return leaf.detach().clone(memory_format=torch.contiguous_format)


def _by_name(bound: inspect.BoundArguments, shapes: Any) -> tuple[dict[str, Any], Any]:
    """The arguments by name and their `dynamic_shapes` entries, with `**kwargs` flattened."""
    named, parameters = dict(bound.arguments), bound.signature.parameters.values()
    rest = next((p.name for p in parameters if p.kind is p.VAR_KEYWORD and p.name in named), None)
    named |= named.pop(rest) if rest else {}
    if not isinstance(shapes, dict):
        return named, shapes
    shapes = dict(shapes)
    shapes |= shapes.pop(rest) if rest in shapes and rest not in named else {}
    return named, dict.fromkeys(named) | shapes  # what is left out is static


def _read_requests(
    named: dict[str, Any], dynamic_shapes: Any, requests: dict[int, AxisRequests]
) -> Any:
    """Fills `requests`, and replaces each string by a dimension whose range export works out."""

    def convert(path: Any, leaf: Any, axes: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or not isinstance(axes, dict | tuple | list):
            return axes
        if not isinstance(axes, dict) and len(axes) != leaf.ndim:
            raise ValueError(f"{pytree.keystr(path)} has {leaf.ndim} axes, not {len(axes)}")
        asked = dict(axes if isinstance(axes, dict) else enumerate(axes))
        if stray := [axis for axis in asked if axis not in range(-leaf.ndim, leaf.ndim)]:
            raise ValueError(f"{pytree.keystr(path)} has no axis {stray[0]!r}")
        asked = requests[id(leaf)] = {axis % leaf.ndim: dim for axis, dim in asked.items()}
        return {axis: Dim.DYNAMIC if isinstance(dim, str) else dim for axis, dim in asked.items()}

    inputs = (
        dict(named) if isinstance(dynamic_shapes, dict) else type(dynamic_shapes)(named.values())
    )
    try:
        return map_dynamic_shapes(convert, inputs, shapes_for_records(inputs, dynamic_shapes))
    except Exception as error:
        reason = str(error).splitlines()[0]
        raise CompileError(
            f"dynamic_shapes does not fit the example inputs: {reason}\n{_HOW}"
        ) from error
