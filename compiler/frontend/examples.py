"""Puts the example inputs and `dynamic_shapes` into the form that torch.export needs."""

import inspect
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.export import Dim
from torch.export.dynamic_shapes import _DerivedDim, _tree_map_with_path
from torch.utils import _pytree as pytree

from ...errors import CompileError

# For one tensor: axis -> a string, a Dim or one of Dim's hints.
AxisRequests: TypeAlias = dict[int, Any]
_HOW = 'Give one entry for each input, with None for a static one, as in [{0: "batch"}, None].'


def prepare_examples(
    module: torch.nn.Module, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> tuple[tuple[Any, ...], dict[str, Any], Any, list[AxisRequests]]:
    """Returns args, kwargs and dynamic_shapes for export, and what was asked of each leaf."""
    if isinstance(args, Mapping) or not isinstance(kwargs, Mapping | None):
        raise CompileError("Give positional examples as a tuple in args, and named ones in kwargs.")
    given = tuple(args) if isinstance(args, tuple | list) else (args,), dict(kwargs or {})
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, *given)
    args, kwargs = examples = pytree.tree_map(_own_copy, given)
    try:
        named = inspect.signature(module.forward).bind(*args, **examples[1]).arguments
    except TypeError as error:
        raise CompileError(
            f"The example inputs do not fit the model: {error}. "
            "Pass them as in compile(model, (x,)) or compile(model, kwargs=inputs)."
        ) from None

    requests: dict[int, AxisRequests] = {}
    if isinstance(dynamic_shapes, dict | tuple | list):
        dynamic_shapes = _read_requests(named, dynamic_shapes, requests)
    elif not isinstance(dynamic_shapes, torch.export.AdditionalInputs | None):
        raise CompileError(f"dynamic_shapes cannot be a {type(dynamic_shapes).__name__}. {_HOW}")
    leaves, structure = pytree.tree_flatten(examples)
    per_leaf = [requests.get(id(leaf), {}) for leaf in leaves]
    if not any(isinstance(dim, _DerivedDim) for axes in per_leaf for dim in axes.values()):
        leaves = list(map(_without_size_one, leaves, per_leaf))
    args, kwargs = pytree.tree_unflatten(leaves, structure)
    return args, dict(kwargs or {}), dynamic_shapes, per_leaf


def _own_copy(leaf: Any) -> Any:
    """Export would take one tensor passed twice for a single input, and would record strides."""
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
        return _tree_map_with_path(convert, inputs, dynamic_shapes, tree_name="inputs")
    except Exception as error:
        reason = str(error).splitlines()[0]
        raise CompileError(
            f"dynamic_shapes does not fit the example inputs: {reason}\n{_HOW}"
        ) from error


def _without_size_one(leaf: Any, axes: AxisRequests) -> Any:
    """Export takes an axis of size 1 for a constant, so a dynamic one is doubled in the example."""
    for axis, dim in axes.items():
        if leaf.shape[axis] == 1 and (isinstance(dim, str | Dim) or dim == Dim.DYNAMIC):
            leaf = torch.cat([leaf, leaf], axis)
    return leaf
