"""A product's input is narrowed by the kernel that computes it, so that no float is stored.

t = map { f }, map -> q8h { t * spreads }  ->  map -> q8h { f * spreads }
"""

from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern

from ....dialects.index import product
from ....dialects.kernel import DotOp, MapOp
from ...rewriting import Rewrite
from ..axes import Axes, ProductAxes, proper_axes, row_axes
from .epilogues import keeps_roles
from .inlining import all_loads_of, count_indices, fits_into, inline, loads_of, sole_consumer


class FuseIntoNarrowing(Rewrite):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, producer: MapOp, rewriter: PatternRewriter) -> None:
        consumer, loads = sole_consumer(producer), loads_of(producer)
        if not isinstance(consumer, MapOp) or not _only_feeds_dots(consumer):
            return
        if consumer.product or consumer.reductions or count_indices(loads) > 1:
            return
        if consumer.result.type.elements != producer.result.type.elements:
            return
        if set(loads[0].axes) != set(proper_axes(consumer)):
            return
        if not (
            self._fits_tiles(producer, consumer)
            if producer.product
            else _fits_rows(producer, consumer)
        ):
            return
        consumer.location = producer.location
        inline(producer, loads, rewriter)

    def _fits_tiles(self, producer: MapOp, consumer: MapOp) -> bool:
        """Whether the narrowing can be the product's epilogue. A tile must hold whole groups."""
        if not keeps_roles(producer, loads_of(producer)[0]):
            return False
        if not consumer.result.type.dtype.is_quantised:
            return True
        import os

        if os.environ.get("NOFUSE"):
            return False
        is_along_columns = _walks_last_axis(producer, consumer) and ProductAxes.of(
            producer
        ).columns == [producer.axes[-1]]
        is_tile = (
            consumer.extents[-1] == 4 * self.compilation.target.lanes()
            and self.compilation.target.vector_registers == 32
        )
        return isinstance(producer.product, DotOp) and is_along_columns and is_tile


def _only_feeds_dots(kernel: MapOp) -> bool:
    readers = [load.parent_op() for load in all_loads_of(kernel)]
    return bool(readers) and all(isinstance(op, DotOp) for op in readers)


def _fits_rows(producer: MapOp, consumer: MapOp) -> bool:
    """Whether each of the producer's reductions, as of a norm, is done once for each run."""
    if not fits_into(producer, consumer) or not _walks_last_axis(producer, consumer):
        return False
    return not producer.reductions or (
        producer.axes[-1] not in row_axes(producer)
        and product(consumer.extents[-2:]) == producer.extents[-1]
    )


def _walks_last_axis(producer: MapOp, consumer: MapOp) -> bool:
    """Whether the consumer's runs lie along the producer's last axis, and only along that."""
    axes = Axes()
    *row, last = loads_of(producer)[0].index(axes)
    group, k = (axes[axis] for axis in consumer.axes[-2:])
    return last.stride(k) == 1 and not any(x.depends_on(group + k) for x in row)
