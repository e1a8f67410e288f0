"""Imports `as_strided`. The IR has no strides, so the operand is permuted into memory order."""

from collections.abc import Callable
from typing import Any

from torch.fx import Node
from xdsl.ir import SSAValue

from ....dialects.index import Expr, maximum
from ....dialects.tensor import type_of
from ..fx.calls import Unsupported, name_of
from .builder import GraphBuilder
from .numbers import Numbers
from .operators import append_operator, used_arguments


def import_strided(
    g: GraphBuilder, numbers: Numbers, node: Node, read: Callable[[Any], Any]
) -> SSAValue:
    arguments, scatters = used_arguments(node), name_of(node) == "aten.as_strided_scatter"
    base, arguments = arguments["input"], {key: read(value) for key, value in arguments.items()}
    offset = arguments["storage_offset"]
    if offset is None:
        offset = numbers.integer(base.meta["val"].storage_offset())
    if base.meta["val"].dtype != node.meta["val"].dtype:
        raise Unsupported("a view of another dtype")

    order = _memory_order(numbers, base.meta["val"])
    arguments["input"] = storage = g.permute(arguments["input"], order)
    arguments["storage_offset"] = offset - numbers.integer(base.meta["val"].storage_offset())
    type = type_of(storage) if scatters else numbers.type(node.meta["val"])
    (result,) = append_operator(g, node, arguments, [type])
    return g.permute(result, list(map(order.index, sorted(order)))) if scatters else result


def _memory_order(numbers: Numbers, example: Any) -> list[int]:
    """The axes in memory order, the one with the longest stride first."""
    extents, strides = (list(map(numbers.integer, x)) for x in (example.shape, example.stride()))
    if 0 in extents:
        return list(range(len(extents)))
    order, step = [axis for axis, extent in enumerate(extents) if extent == 1], Expr.of(1)
    while len(order) < len(extents):
        axis = next(
            (n for n, stride in enumerate(strides) if stride == step and n not in order), None
        )
        if axis is None:
            raise Unsupported("a tensor whose memory has gaps or overlaps")
        order, step = [axis, *order], step * maximum(extents[axis], 1)
    return order
