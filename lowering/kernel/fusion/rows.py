"""fuse-rows: reductions move into the kernel that uses them, and run while the row is in cache.

Softmax, layer norm and RMS norm each become one kernel this way.
"""

from xdsl.dialects.builtin import f64
from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern

from ....dialects.index import at_most
from ....dialects.kernel import MapOp
from ...rewriting import Rewrite
from ..axes import count_points, proper_axes, row_axes
from .inlining import (
    FusionPass,
    count_indices,
    fits_into,
    inline,
    loads_of,
    product_fed_by,
    reads_once,
    sole_consumer,
)

# A value that a row needs twice, like softmax's exp, is computed twice to save its trip to memory.
MOST_PASSES_OVER_A_ROW = 2


class FuseIntoRow(Rewrite):
    """m = map (i) { reduce x[i, k] }, map (i, j) { g(x[i, j], m[i]) }  ->  one map"""

    CONSUMERS_FIRST = True

    @op_type_rewrite_pattern
    def match_and_rewrite(self, producer: MapOp, rewriter: PatternRewriter) -> None:
        consumer, loads = sole_consumer(producer), loads_of(producer)
        if not isinstance(consumer, MapOp) or consumer.product or producer.product:
            return
        copies, rows = count_indices(loads), set(loads[0].axes)
        if not fits_into(producer, consumer, copies):
            return
        once_per_row = (
            copies == 1
            and rows <= set(consumer.axes)
            and at_most(count_points(rows), producer.result.type.elements)
            and (not consumer.reductions or rows == set(row_axes(consumer)))
        )
        if producer.reductions:
            pays = once_per_row and row_axes(producer) == proper_axes(producer)
        else:
            repeatable = copies <= MOST_PASSES_OVER_A_ROW and all(map(reads_once, loads))
            if copies > 1 and _is_costly(producer):  # fuse-attention needs its softmax whole
                repeatable &= any(map(product_fed_by, loads_of(consumer)))
            pays = bool(consumer.reductions) and (once_per_row or repeatable)
        if pays:
            inline(producer, loads, rewriter)


def _is_costly(producer: MapOp) -> bool:
    """Whether it has a function of float64, which takes longer than a trip to memory."""
    ops = producer.block.ops
    return any(op.dialect_name() == "math" and op.result_types == (f64,) for op in ops)


class FuseRows(FusionPass):
    name = "fuse-rows"
    REWRITES = (FuseIntoRow,)
