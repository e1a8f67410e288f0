"""Imports a node as the `aten` op of its name."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_or
from xdsl.ir import SSAValue
from xdsl.utils.exceptions import VerifyException

from ....dialects.aten.call import Kind, map_leaves
from ....dialects.tensor import TensorType
from ....lowering.to_kernel.operators import LOWERINGS
from ....lowering.to_kernel.operators.table import Lowering
from ..decompositions.custom import users_formula
from ..fx.calls import Unsupported, defaults, name_of, named_arguments
from .builder import GraphBuilder

# The result's type says all that these do: every tensor is dense, row-major and on the CPU.
_IN_THE_TYPE = {
    "dtype",
    "layout",
    "device",
    "pin_memory",
    "memory_format",
    "non_blocking",
    "implicit",
    "half_to_float",
}


def lowering_of(node: Node) -> Lowering:
    name, overload = name_of(node), getattr(node.target, "_overloadname", "")
    if (lowering := LOWERINGS.get(f"{name}.{overload}") or LOWERINGS.get(name)) is None:
        if (lowering := users_formula(node.target)) is None:
            raise Unsupported
        ours, theirs = list(lowering.op_type.parameters()), list(named_arguments(node))
        if set(ours) != set(theirs):
            raise Unsupported(
                f"a formula that takes {', '.join(ours)}, and not {', '.join(theirs)}"
            )
    return lowering


def used_arguments(node: Node) -> dict[str, Any]:
    """The node's arguments that its op has. The others must not matter."""
    parameters, usual = lowering_of(node).op_type.parameters(), defaults(node)
    arguments = named_arguments(node)
    if scales := [x for x in arguments if x.startswith("scales") and x not in parameters]:
        arguments["scale_factors"] = list(map(arguments.pop, scales))
    if "channels_last" in parameters.keys() - arguments.keys():
        arguments["channels_last"] = _is_channels_last(arguments["input"].meta["val"])
    for key, value in arguments.items():
        if (
            key not in parameters
            and key not in _IN_THE_TYPE
            and value not in (None, usual.get(key))
        ):
            raise Unsupported(f"the argument {key}")
    return {key: value for key, value in arguments.items() if key in parameters}


def _is_channels_last(example: torch.Tensor) -> bool:
    """Whether the tensor is dense with its channels innermost, as far as its sizes prove."""
    step = 1
    for axis in (1, *reversed(range(2, example.ndim)), 0):
        extent = example.shape[axis]
        if not statically_known_true(sym_or(extent == 1, example.stride(axis) == step)):
            return False
        step *= extent
    return example.ndim > 3


def append_operator(
    g: GraphBuilder, node: Node, arguments: dict[str, Any], types: Sequence[TensorType]
) -> Sequence[SSAValue]:
    lowering = lowering_of(node)
    for key, value in arguments.items():
        parameter = lowering.op_type.parameters()[key]
        if parameter.kind is Kind.LITERAL and not Kind.LITERAL.accepts(
            map_leaves(value, lambda x: x)
        ):
            raise Unsupported(f"an argument {key} that is complex, or is computed during the call")
    op = lowering.op_type(types, **arguments)
    try:
        op.verify_()
    except VerifyException:
        raise Unsupported(f"the overload {node.target}") from None
    if lowering.refusal and (what := lowering.refusal(op)):
        raise Unsupported(what)
    return g.append(op)
