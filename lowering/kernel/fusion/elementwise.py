"""fuse-elementwise: chains of element-wise kernels become one."""

from xdsl.dialects import arith
from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern

from ....dialects.kernel import IndexOp, LoadOp, MapOp, YieldOp, kernel_of
from ...rewriting import Rewrite
from ..axes import proper_axes
from ..layout.concatenation import is_part_of_concatenation
from .inlining import (
    FusionPass,
    count_indices,
    count_ops,
    fits_into,
    inline,
    loads_of,
    product_fed_by,
    reads_once,
    sole_consumer,
)

MOST_OPS_TO_REPEAT = 12


class FuseIntoSoleReader(Rewrite):
    """t = map (i) { f(x[i]) }, map (i) { g(t[i]) }  ->  map (i) { g(f(x[i])) }

    Nothing is computed twice. `f` may be a reduction, if the reader has none of its own.
    """

    CONSUMERS_FIRST = True

    @op_type_rewrite_pattern
    def match_and_rewrite(self, producer: MapOp, rewriter: PatternRewriter) -> None:
        consumer, loads = sole_consumer(producer), loads_of(producer)
        if consumer is None or producer.product or not fits_into(producer, consumer):
            return
        if count_indices(loads) > 1 or not all(map(reads_once, loads)):
            return
        if any(map(product_fed_by, loads)):
            return
        if producer.next_op is consumer and is_part_of_concatenation(consumer):
            return  # write-in-place does better: it takes the producer's own producers along
        if producer.reductions:
            if not isinstance(consumer, MapOp) or consumer.product or consumer.reductions:
                return
        inline(producer, loads, rewriter)


class RepeatCheapBroadcast(Rewrite):
    """A tensor that is cheap to compute from smaller ones is computed wherever it is read.

    That keeps constants, ranges and attention masks, which grow as seq * seq, out of memory.
    """

    @op_type_rewrite_pattern
    def match_and_rewrite(self, producer: MapOp, rewriter: PatternRewriter) -> None:
        if count_ops(producer) > MOST_OPS_TO_REPEAT:
            return
        for op in producer.block.ops:
            if isinstance(op, LoadOp):
                if len(op.axes) >= len(proper_axes(producer)):
                    return
            elif not isinstance(op, IndexOp | YieldOp):
                if op.dialect_name() != "arith" or isinstance(op, arith.DivfOp):
                    return
        for load in loads_of(producer):
            consumer = kernel_of(load)
            if consumer and not product_fed_by(load) and fits_into(producer, consumer):
                inline(producer, [load], rewriter)


class FuseElementwise(FusionPass):
    name = "fuse-elementwise"
    REWRITES = (FuseIntoSoleReader, RepeatCheapBroadcast)
