"""Computes the data-dependent size of a result, ahead of the op that has it in its type."""

from collections.abc import Callable
from typing import Any

from xdsl.ir import SSAValue

from ....dialects.index import Expr, ceil_div, from_start, maximum, minimum
from ....dialects.tensor import shape_of, type_of
from .builder import GraphBuilder
from .numbers import Numbers


def _nonzero(g: GraphBuilder, input: SSAValue) -> Expr:
    return g.count(input)


def _index(g: GraphBuilder, input: SSAValue, indices: list[SSAValue | None]) -> Expr:
    return g.count(next(x for x in indices if x is not None and type_of(x).dtype.is_unsigned))


def _slice(g: GraphBuilder, input: SSAValue, dim: int, start: Any, end: Any, step: Any) -> Expr:
    extent = shape_of(input)[dim]
    if end is None or (isinstance(end, int) and end >= 1 << 62):
        end = extent
    last = minimum(from_start(end, extent), extent)
    return ceil_div(maximum(last - from_start(start or 0, extent), 0), step)


_COUNTS: dict[str, Callable[..., Expr]] = {
    "aten.nonzero": _nonzero,
    "aten.index": _index,
    "aten.slice": _slice,
}


def find_result_size(
    g: GraphBuilder, numbers: Numbers, name: str, arguments: dict[str, Any], example: Any
) -> None:
    if name not in _COUNTS:
        return
    new = [extent for extent in example.shape if numbers.unknown(extent)]
    # Export may have concluded what the count of `nonzero` is. Only that op relies on it.
    for extent in example.shape[:1] if name == "aten.nonzero" else new[:1]:
        numbers.learn(extent, _COUNTS[name](g, **arguments))
