"""fold-padding: a convolution reads its input with implicit zero padding, not a padded copy."""

from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern

from ....dialects.index import flatten
from ....dialects.kernel import LoadOp, MapOp
from ...rewriting import Rewrite, RewritePass
from ..axes import Axes, innermost_axis


class ReadPadded(Rewrite):
    """p = map (i) { padded x[i - 1] }, contract (k) { p[i + k] }  ->  contract { padded x[...] }

    The schedules test for the border once for each run of channels, so such runs must exist. A
    photograph's three planes are padded by a copy.
    """

    @op_type_rewrite_pattern
    def match_and_rewrite(self, kernel: MapOp, rewriter: PatternRewriter) -> None:
        if kernel.convolution is None or (load := kernel.convolution.lhs).padded:
            return
        copy = load.source.owner
        if not isinstance(copy, MapOp) or (source := copy.only_load) is None or not source.padded:
            return
        axes, inner = Axes(), innermost_axis(kernel)
        index = axes.behind(load, copy, source)
        if inner is None or flatten(index, source.source_type.shape).stride(axes[inner]) != 1:
            return
        if not any(index[n].depends_on(axes[inner]) for n in source.unproved(index)):
            rewriter.replace(load, LoadOp.of(source.source, index, axes.by_variable, source.padded))


class FoldPadding(RewritePass):
    name = "fold-padding"
    REWRITES = (ReadPadded,)
