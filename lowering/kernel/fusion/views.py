"""fold-views: reshape, permute, expand and slice become the indices of their readers."""

from collections.abc import Sequence

from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern

from ....dialects.index import Call, Expr, count_calls, flatten
from ....dialects.kernel import ContractOp, LoadOp, MapOp
from ...rewriting import Rewrite
from ..axes import Axes, channel_stride, innermost_axis
from .inlining import (
    FusionPass,
    all_loads_of,
    inline,
    loads_of,
    location_through,
    nests,
    product_fed_by,
    reads_once,
)


class FoldView(Rewrite):
    """t = map (i, j) { x[j, i] }  ...  t[a, b]  ->  x[b, a]"""

    CONSUMERS_FIRST = True

    @op_type_rewrite_pattern
    def match_and_rewrite(self, view: MapOp, rewriter: PatternRewriter) -> None:
        fold_view(view, rewriter)


def fold_view(view: MapOp, rewriter: PatternRewriter) -> None:
    source = view.only_load
    if source is not None and not source.unproved(source.index(Axes())):
        source.padded = None  # as where a size already is the multiple that it is padded to
    if source is None or source.padded:
        return
    for load in all_loads_of(view):
        if not load.padded or not nests(view, load):
            continue
        axes = Axes()
        if _keeps_borders(view, source, load.unproved(load.index(axes))):
            index = axes.behind(load, view, source)
            direct = LoadOp.of(source.source, index, axes.by_variable, load.padded)
            direct.location = location_through(view, source, load)
            rewriter.replace(load, direct)
    loads = (load for load in loads_of(view) if not _slides_over_border(load, view, source))
    inline(view, [load for load in loads if _stays_fast(load, view, source)], rewriter)


def _slides_over_border(load: LoadOp, view: MapOp, source: LoadOp) -> bool:
    """Whether overlapping windows read a reflected, repeated or circular padding.

    They would have to gather, so such a view is copied once.
    """

    def borders(offset: Expr) -> int:
        calls = {x for x in offset.atoms() if isinstance(x, Call) and x.function != "div"}
        reshapes = {x for x in calls if Call("div", x.lhs, x.rhs) in offset.atoms()}
        return sum(sum(not v.is_size for v in Expr.of(x).variables) > 1 for x in calls - reshapes)

    if not count_calls(source.exprs.data):
        return False
    axes = Axes()
    folded = flatten(axes.behind(load, view, source), source.source_type.shape)
    return borders(folded) > borders(axes.offset(load)) and not reads_once(load)


def _keeps_borders(view: MapOp, source: LoadOp, dimensions: Sequence[int]) -> bool:
    """Whether each of the view's `dimensions` maps to one whole dimension of its source."""
    axes = Axes()
    places = list(zip(source.index(axes), source.source_type.shape, strict=True))
    return all(
        [place for place in places if place[0].depends_on(axis)] == [(axis, extent)]
        for axis, extent in ((axes[view.axes[n]], view.extents[n]) for n in dimensions)
    )


def _stays_fast(load: LoadOp, view: MapOp, source: LoadOp) -> bool:
    """Whether `view` can fold into `load` without slowing down a product.

    A product's inner loop must walk its factors by a fixed stride, and channels one by one. A view
    that would break that stays, and the kernel before it is then fused to write its layout.
    """
    product = product_fed_by(load)
    if product is None:
        return True
    kernel, axes = product.parent_op(), Axes()
    offset = flatten(axes.behind(load, view, source), source.source_type.shape)
    if isinstance(product, ContractOp) and isinstance(kernel, MapOp):
        if load is product.rhs:  # it is packed anyway, but a filter must keep its channels
            is_repeated = not all(offset.depends_on(axes[axis]) for axis in load.axes)
            return not (product.is_convolution and is_repeated)
        if product.is_convolution and (inner := innermost_axis(kernel)) is not None:
            before = channel_stride(axes.offset(load), axes[inner])
            return channel_stride(offset, axes[inner]) in (1, before)
    return offset.stride(axes[product.axes[-1]]) is not None


class FoldViews(FusionPass):
    name = "fold-views"
    REWRITES = (FoldView,)
