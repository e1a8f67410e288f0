"""Finds the keys that attention may skip: those at either end that a block of queries sees none of.

The mask is evaluated and not recognised, so this serves causal masks, windows and padding, however
they are spelled. It changes no result. A NaN or an infinity gets through a mask, as NaN, so keys
are only skipped if they, their values and the queries are of moderate size, or lie in a cache.
"""

import math
from collections.abc import Callable, Mapping, Sequence

from xdsl.dialects import arith
from xdsl.dialects import math as ops
from xdsl.dialects.builtin import VectorType, i1
from xdsl.ir import SSAValue

from .....dialects.index import Expr, Index, at_most, ceil_div, maximum, minimum
from .....dialects.kernel import AttentionOp
from ....kernel.axes import ProductAxes
from ....kernel.rows.masks import MODERATE
from ...builder import Cell, Lanes
from ..body import VECTORS_IN_FLIGHT
from ..combiners import Combiner
from ..function import KernelFunction
from ..tiles import block_length

_MONOTONE = (arith.AddfOp, arith.SubfOp, arith.MulfOp, arith.ExtFOp, arith.TruncFOp, ops.TanhOp)


def visible_keys(
    f: KernelFunction,
    roles: ProductAxes,
    attention: AttentionOp,
    batch: Expr,
    queries: Lanes,
    first: Expr,
    present: Expr,
) -> tuple[Expr, Expr] | None:
    """The range of keys that `present` queries from `first` need, or None if known to be all."""
    b, keys, similarity = f.b, attention.extents[0], attention.similarity
    if not (at_most(1, keys) and may_hide_keys(attention)):
        return None
    (key,), (k,) = attention.axes, similarity.axes
    start, end = Cell(b, "first_key", 0, keys), Cell(b, "keys", keys, keys)

    def is_hidden(at: Expr) -> SSAValue:
        point = roles.at(batch, queries.position) | {key: b.let(at, keys)}
        any_left = b.compare("slt", b.index(start.get()), b.index(end.get()))
        return b.apply(arith.AndIOp, are_hidden(f, attention, point, queries), any_left)

    with b.as_long_as(lambda: is_hidden(maximum(end.get() - 1, 0))):
        end.set(end.get() - 1)
    with b.as_long_as(lambda: is_hidden(minimum(start.get(), keys - 1))):
        start.set(start.get() + 1)

    low, high = start.get(), end.get()
    if attention.cached:
        return low, high
    with b.when(b.compare("slt", b.index(high - low), b.index(keys))):

        def query_at(n: Expr, v: Lanes) -> SSAValue:
            point = roles.at(batch, b.let(first + n, roles.extents[1])) | {k: v.position}
            return f.at(point, v)[similarity.lhs.result]

        def skipped(n: Expr) -> Expr:
            return b.let((high + n) % keys, keys)  # those after the range, and then those before

        def key_at(n: Expr, v: Lanes) -> SSAValue:
            point = roles.at(batch) | {key: skipped(n), k: v.position}
            return f.at(point, v)[similarity.rhs.result]

        def value_at(n: Expr, v: Lanes) -> SSAValue:
            point = roles.at(batch, column=v.position) | {key: skipped(n)}
            return f.at(point, v)[attention.rhs.result]

        # The sum of all their squares bounds each product of a query and a key.
        width = VECTORS_IN_FLIGHT * f.target.lanes(attention.rhs.source_type.dtype)
        total, count = b.constant(0, VectorType(attention.result.type, [width])), keys - high + low
        total = _add_squares(f, total, width, present, similarity.extents[0], query_at)
        total = _add_squares(f, total, width, count, similarity.extents[0], key_at)
        total = _add_squares(f, total, width, count, roles.extents[2], value_at)
        total = Combiner.of("sum", attention.result.type).join_lanes(b, total)
        with b.when(b.compare("ugt", total, MODERATE)):
            start.set(0)
            end.set(keys)
    return start.get(), end.get()


def may_hide_keys(attention: AttentionOp) -> bool:
    return _has_mask(attention) and _is_monotone(attention)


def are_hidden(
    f: KernelFunction, attention: AttentionOp, point: Mapping[SSAValue, Expr], lanes: Lanes
) -> SSAValue:
    """Whether the mask hides the key in all lanes.

    It tests two extreme products: a monotone score that is -inf at both is so between them.
    """
    b, hidden = f.b, f.b.constant(1, i1)
    for end in (-MODERATE, MODERATE):
        body = f.at(point, lanes)
        body.given(attention.similarity.result, b.constant(end, attention.result.type))
        hidden = b.apply(
            arith.AndIOp, hidden, b.compare("oeq", body[attention.yielded[0]], -math.inf)
        )
    if lanes.mask is not None:
        hidden = b.select(lanes.mask, hidden, 1)
    return Combiner.of("min", i1).join_lanes(b, hidden)


def _add_squares(
    f: KernelFunction,
    total: SSAValue,
    width: int,
    rows: Index,
    length: Expr,
    element: Callable[[Expr, Lanes], SSAValue],
) -> SSAValue:
    b = f.b

    def add_row(row: Expr, state: Sequence[SSAValue]) -> Sequence[SSAValue]:
        def add_part(part: Expr, state: Sequence[SSAValue]) -> list[SSAValue]:
            x = element(row, b.lanes(part * width, width, block_length(length, part, width)))
            return [b.fma(x, x, state[0])]

        return b.fold(ceil_div(length, width), state, add_part, "part")

    return b.fold(rows, [total], add_row, "row")[0]


def _has_mask(attention: AttentionOp) -> bool:
    """Whether the score depends on the key other than through its product with the query."""
    users = {use.operation for use in attention.axes[0].uses}
    return bool(users - {attention.rhs, attention.similarity.rhs})


def _is_monotone(attention: AttentionOp) -> bool:
    """Whether the score only rises, or only falls, with the product of the query and the key."""
    varying: set[SSAValue] = {attention.similarity.result}
    for op in attention.block.ops:
        places = [n for n, operand in enumerate(op.operands) if operand in varying]
        if not places or op is attention.block.last_op:
            continue
        if isinstance(op, arith.SelectOp):
            keeps_order = 0 not in places
        elif isinstance(op, arith.DivfOp):
            keeps_order = places == [0]
        else:
            keeps_order = isinstance(op, _MONOTONE) and len(places) == 1
        if not keeps_order:
            return False
        varying.update(op.results)
    return True
