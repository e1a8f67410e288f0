"""fold-padding: a convolution reads its input with implicit zero padding, not a padded copy."""

from xdsl.ir import Block, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern

from ....dialects.index import Expr, Shape, at_most, flatten
from ....dialects.kernel import LoadOp, MapOp
from ...compilation import Compilation
from ...rewriting import Rewrite, RewritePass
from ...to_kernel.builder import KernelBuilder, Tensor
from ...to_kernel.operators.views import moved
from ..axes import Axes, channel_stride, innermost_axis


class ReadPadded(Rewrite):
    """p = map (i) { padded x[i - 1] }, contract (k) { p[i + k] }  ->  contract { padded x[...] }

    The schedules test for the border once for each run of channels, so such runs must exist. A
    photograph's three planes are padded by a copy. A copy that also moves the channels last
    becomes a plain transposition.
    """

    def __init__(self, compilation: Compilation, stage: str) -> None:
        super().__init__(compilation, stage)
        self.transposed: dict[tuple[Block | None, SSAValue, int], SSAValue] = {}
        """The transpositions so far. The phases of a transposed convolution all read one."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, kernel: MapOp, rewriter: PatternRewriter) -> None:
        if kernel.convolution is None or (load := kernel.convolution.lhs).padded:
            return
        copy = load.source.owner
        if not isinstance(copy, MapOp) or (source := copy.only_load) is None or not source.padded:
            return
        axes, inner = Axes(), innermost_axis(kernel)
        index = axes.behind(load, copy, source)
        if inner is None or any(index[n].depends_on(axes[inner]) for n in source.unproved(index)):
            return
        image, channel = source.source, axes[inner]
        if channel_stride(flatten(index, source.source_type.shape), channel) != 1:
            n = _channel_dimension(index, channel)
            if n is None or channel_stride(axes.offset(load), channel) != 1:
                return
            if at_most(2 * copy.result.type.elements, source.source_type.elements):
                return  # it reads only a slice
            if (key := (kernel.parent, image, n)) not in self.transposed:
                self.transposed[key] = moved(
                    Tensor(KernelBuilder(rewriter, kernel), image), n, -1
                ).value
                self.transposed[key].name_hint = copy.result.name_hint
            image, index = self.transposed[key], (*index[:n], *index[n + 1 :], index[n])
        rewriter.replace(load, LoadOp.of(image, index, axes.by_variable, source.padded))


def _channel_dimension(index: Shape, channel: Expr) -> int | None:
    """The one dimension that `channel` steps along, element by element."""
    found = [n for n, at in enumerate(index) if at.depends_on(channel)]
    return found[0] if len(found) == 1 and channel_stride(index[found[0]], channel) == 1 else None


class FoldPadding(RewritePass):
    name = "fold-padding"
    REWRITES = (ReadPadded,)
