"""A product's input is narrowed by the kernel that computes it, so that no float is stored.

t = map { f }, map -> q8h { t * spreads }  ->  map -> q8h { f * spreads }
"""

from xdsl.dialects.builtin import f32
from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern

from ....dialects.index import product
from ....dialects.kernel import DotOp, LoadOp, MapOp
from ...rewriting import Rewrite
from ...to_loops.schedules.tile_sizes import TileModel
from ..axes import Axes, ProductAxes, row_axes
from .epilogues import keeps_roles, takes_each_once
from .inlining import all_loads_of, fits_into, inline, loads_of, sole_consumer


class FuseIntoNarrowing(Rewrite):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, producer: MapOp, rewriter: PatternRewriter) -> None:
        consumer, loads = sole_consumer(producer), loads_of(producer)
        if not isinstance(consumer, MapOp) or not _only_feeds_dots(consumer):
            return
        if not takes_each_once(consumer, producer):
            return
        fits = self._fits_tiles if producer.product else _fits_rows
        if fits(producer, consumer, loads[0]):
            consumer.location = producer.location
            inline(producer, loads, rewriter)

    def _fits_tiles(self, producer: MapOp, consumer: MapOp, load: LoadOp) -> bool:
        """Whether the narrowing can be the epilogue. To quantise, a good tile must hold a group."""
        if not keeps_roles(producer, load):
            return False
        if not consumer.result.type.dtype.is_quantised:
            return True
        roles = ProductAxes.of(producer)
        if not isinstance(producer.product, DotOp) or roles.columns != [producer.axes[-1]]:
            return False
        if producer.product.result.type != f32:
            return False  # a group waits in the place of its sums
        model, group = TileModel.of(producer, self.compilation.target), consumer.extents[-1]
        (_, width), _ = model.best(*roles.extents[1:], None)
        return width == group and _runs_along_last_axis(consumer, load)


def _only_feeds_dots(kernel: MapOp) -> bool:
    readers = [load.parent_op() for load in all_loads_of(kernel)]
    return bool(readers) and len(kernel.axes) > 1 and all(isinstance(op, DotOp) for op in readers)


def _fits_rows(producer: MapOp, consumer: MapOp, load: LoadOp) -> bool:
    """Whether each of the producer's reductions, as of a norm, would be done once for a run."""
    if not fits_into(producer, consumer) or not _runs_along_last_axis(consumer, load):
        return False
    is_one_run = product(consumer.extents[-2:]) == producer.extents[-1]
    return not producer.reductions or (is_one_run and producer.axes[-1] not in row_axes(producer))


def _runs_along_last_axis(consumer: MapOp, load: LoadOp) -> bool:
    """Whether the groups of a run lie along the last axis of what it loads, and only along that."""
    axes = Axes()
    group, k = (axes[axis] for axis in consumer.axes[-2:])
    *row, last = load.index(axes)
    return last.stride(k) == 1 and not any(x.depends_on(group + k) for x in row)
