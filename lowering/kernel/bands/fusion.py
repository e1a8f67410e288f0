"""fuse-bands: a chain of kernels on a large image runs on one band of it after another.

    t = map (y < 112) { ... x[y] }, u = map (y < 56) { contract (k < 3) { t[y * 2 + k - 1] } }  ->

    u = bands (band < 14) {
      t = map (y < 9) { ... x[start + y] }
      u = map (y < 4) { contract (k < 3) { t[(band * 4 + y) * 2 + k - 1 - start] } }
    }

So `t` never leaves the cache, and the rows that two bands share are computed twice. A band of `t`
is moved to lie inside the image, which leaves the padding where it was.
"""

import math
import operator
from collections.abc import Sequence

from xdsl.dialects.builtin import IndexType, i64
from xdsl.ir import Block
from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern
from xdsl.rewriter import Rewriter

from ....dialects.index import Expr, Shape, flatten, maximum, minimum
from ....dialects.kernel import BandsOp, IndexOp, MapOp, YieldOp, kernel_of
from ....dialects.tensor import TensorType
from ...rewriting import Rewrite, RewritePass
from ..axes import Axes
from ..fusion.inlining import BodyCopy
from .plan import SAMPLE, Plan, best_plan


class FuseChain(Rewrite):
    CONSUMERS_FIRST = True

    @op_type_rewrite_pattern
    def match_and_rewrite(self, last: MapOp, rewriter: PatternRewriter) -> None:
        if kernel_of(last) or (plan := best_plan(last, self.compilation.target)) is None:
            return
        self.report(last, f"{len(plan.chain)} kernels run in {math.prod(plan.counts)} bands")
        rewriter.replace(last, _in_bands(plan))
        for link in plan.chain[1:]:
            rewriter.erase(link.kernel)


def _in_bands(plan: Plan) -> BandsOp:
    last, axes = plan.chain[0].kernel, Axes()
    extents = last.extents[SAMPLE], *map(Expr.of, plan.counts)
    block = Block(arg_types=[IndexType()] * len(extents))
    for argument, name in zip(block.args, ("sample", "band", "piece"), strict=False):
        argument.name_hint = name
    corners = _corners(plan, *axes.declare_block(block, extents))

    steps = [
        _band_of(link.kernel, corner, shape, axes)
        for link, corner, shape in zip(plan.chain, corners, plan.shapes, strict=True)
    ]
    links = zip(steps, plan.chain[1:], steps[1:], corners[1:], strict=False)
    for reader, link, band, corner in links:
        for load in (load for load in reader.loads() if load.source is link.kernel.result):
            index = list(map(operator.sub, load.index(axes), corner))
            Rewriter.replace_op(load, load.redirected(band.result, index, axes.by_variable))
    start = IndexOp.at([flatten(corners[0], last.extents)], axes.by_variable, i64)
    block.add_ops([*reversed(steps), start, YieldOp(start.result, steps[0].result)])
    return BandsOp.over(extents, block, [last.result.type])


def _corners(plan: Plan, sample: Expr, *band: Expr) -> list[Shape]:
    """The index of the first element of each kernel's band."""
    corners: list[Shape] = []
    starts = {n: at * length for at, (n, length) in zip(band, plan.lengths.items(), strict=True)}
    for link, shape in zip(plan.chain, plan.shapes, strict=True):
        for n, start in starts.items():
            wanted = start * link.footprints[n].stride + link.footprints[n].low
            starts[n] = minimum(maximum(wanted, 0), link.shape[n] - shape[n])
        corners.append((sample, *(starts.get(n, Expr()) for n in range(1, len(shape)))))
    return corners


def _band_of(kernel: MapOp, corner: Shape, shape: Sequence[int], axes: Axes) -> MapOp:
    extents, block = tuple(map(Expr.of, shape)), Block(arg_types=kernel.block.arg_types)
    for old, new in zip(kernel.axes, block.args, strict=True):
        new.name_hint = old.name_hint
    point = map(operator.add, corner, axes.declare_block(block, extents))
    block.add_ops(BodyCopy(axes, dict(zip(kernel.axes, point, strict=True))).block(kernel.block))
    step = MapOp.over(extents, block, [TensorType.of(kernel.result.type.dtype, extents)])
    step.location, step.result.name_hint = kernel.location, kernel.result.name_hint
    return step


class FuseBands(RewritePass):
    name = "fuse-bands"
    REWRITES = (FuseChain,)
