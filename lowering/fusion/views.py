"""fold-views: reshape, permute, expand and slice become the indices of their readers."""

from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern

from ...dialects.index import flatten
from ...dialects.kernel import ContractOp, LoadOp, MapOp
from ..axes import Axes
from ..rewriting import Rewrite
from .inlining import FusionPass, inline, loads_of, product_fed_by


class FoldView(Rewrite):
    """t = map (i, j) { x[j, i] }  ...  t[a, b]  ->  x[b, a]"""

    CONSUMERS_FIRST = True

    @op_type_rewrite_pattern
    def match_and_rewrite(self, view: MapOp, rewriter: PatternRewriter) -> None:
        source = view.block.first_op
        if isinstance(source, LoadOp) and source.result is view.yielded[0]:
            loads = [load for load in loads_of(view) if _stays_fast(load, view, source)]
            inline(view, loads, rewriter)


def _stays_fast(load: LoadOp, view: MapOp, source: LoadOp) -> bool:
    """A product's inner loop must walk its factors by a fixed stride.

    A view that would break that stays, and the kernel before it is then fused to write its layout.
    """
    product = product_fed_by(load)
    if product is None:
        return True
    if isinstance(product, ContractOp) and load is product.rhs:
        if isinstance(product.parent_op(), MapOp):
            return True  # it is packed anyway
    axes = Axes()
    index = source.index(dict(zip(view.axes, load.index(axes), strict=True)))
    return flatten(index, source.source_type.shape).stride(axes[product.axes[0]]) is not None


class FoldViews(FusionPass):
    name = "fold-views"
    REWRITES = (FoldView,)
