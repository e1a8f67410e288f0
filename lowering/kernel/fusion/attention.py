"""fuse-attention: nothing of the size queries x keys is stored.

    s = map (i, j) { g(contract (k) { q[i, k], key[j, k] }) }
    p = map (i, j) { softmax of s[i, :] }
    map (i, f) { contract (j) { p[i, j], v[j, f] } }
                    ->  map (i, f) { attention (j) { g(contract (k) { ... }), v[j, f] } }

Scaling, masks, biases and caps are all just `g`, so it does not matter how a model spells them.
"""

from collections.abc import Hashable

from xdsl.dialects import arith
from xdsl.dialects import math as ops
from xdsl.dialects.builtin import FloatAttr
from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern

from ....dialects.index import Expr, at_most
from ....dialects.kernel import AttentionOp, ContractOp, LoadOp, MapOp, ReduceOp
from ....dialects.source import fused
from ...rewriting import Rewrite, other_users
from ...to_kernel.builder import KernelBuilder, Tensor
from ...to_kernel.scalar import Scalar
from ..axes import (
    LARGEST_FUSED_HEAD,
    Axes,
    ProductAxes,
    count_points,
    extent_of,
    fits_a_head,
    proper_axes,
    row_axes,
)
from .inlining import FusionPass, count_ops, fits_into, inline, sole_consumer

_MOST_OPS_IN_A_SOFTMAX = 20
_MOST_KERNELS_IN_A_MASK = 4
_FEWEST_SHARERS = 4


class JoinAroundSoftmax(Rewrite):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, kernel: MapOp, rewriter: PatternRewriter) -> None:
        weighted = kernel.product
        if not isinstance(weighted, ContractOp):
            return
        softmax = weighted.lhs.source.owner
        if not isinstance(softmax, MapOp) or (score := _input_of_softmax(softmax)) is None:
            return
        scores = score.source.owner
        if not isinstance(scores, MapOp) or not isinstance(scores.product, ContractOp):
            return
        if kernel.convolution or scores.convolution:
            return
        similarity, (keys,) = scores.product, weighted.extents
        if any(
            self.weights.of(product.rhs.source) is not None for product in (weighted, similarity)
        ):
            return  # a product with packed weights is faster
        if keys == 1 or not at_most(1, keys) or keys != softmax.extents[-1]:
            return

        axes = Axes()
        key, (*row, column) = axes[weighted.axes[0]], weighted.lhs.index(axes)
        index = score.index(dict(zip(softmax.axes, [*row, column], strict=True)))
        point = dict(zip(scores.axes, index, strict=True))
        query = similarity.lhs.index(point | {similarity.axes[0]: axes[similarity.axes[0]]})
        if column != key or any(position.depends_on(key) for position in (*row, *query)):
            return self.decline(softmax, "it does not run over the keys of both products")
        if not any(position.depends_on(key) for position in index):
            return
        is_private = sole_consumer(scores) is softmax and sole_consumer(softmax) is kernel
        if not is_private or not softmax.result.has_one_use():
            others = other_users([scores.result, softmax.result], kernel) or "the same kernel"
            return self.decline(softmax, f"the scores or the weights are also used by {others}")
        if not all(map(fits_a_head, (similarity.extents[0], ProductAxes.of(kernel).extents[2]))):
            return self.decline(softmax, f"a head is dynamic or wider than {LARGEST_FUSED_HEAD}")

        self.report(softmax, "computed blockwise between its two products")
        rewriter.replace(weighted.lhs, load := LoadOp.of(scores.result, index, axes.by_variable))
        attention = AttentionOp.over(
            weighted.extents, weighted.body.detach_block(0), weighted.result_types
        )
        attention.location = fused(weighted, softmax)
        rewriter.erase(softmax)
        rewriter.replace(weighted, attention)
        inline(scores, [load], rewriter)


def _input_of_softmax(kernel: MapOp) -> LoadOp | None:
    """The load `x`, if the kernel is exp(x - max(x)) * (1 / sum(exp(x - max(x)))) by rows."""
    load = next((op for op in kernel.block.ops if isinstance(op, LoadOp)), None)
    if load is None or not kernel.axes or count_ops(kernel) > _MOST_OPS_IN_A_SOFTMAX:
        return None
    axes, last = Axes(), kernel.axes[-1]
    if last in row_axes(kernel) or any(r.extents != kernel.extents[-1:] for r in kernel.reductions):
        return None
    axes.update({reduction.axes[0]: axes[last] for reduction in kernel.reductions})

    def spelled(value: SSAValue) -> Hashable:
        match op := value.owner:
            case LoadOp():
                return op.source, op.index(axes)
            case ReduceOp(first=None) if op.parent is kernel.block:
                return op.combiner.data, spelled(op.yielded[0])
            case arith.ConstantOp(value=FloatAttr(value=number)):
                return number.data
            case arith.SubfOp() | arith.MulfOp() | arith.DivfOp() | ops.ExpOp():
                return type(op), *map(spelled, op.operands)
        return value

    x = spelled(load.result)
    exp = ops.ExpOp, (arith.SubfOp, x, ("max", x))
    expected = arith.MulfOp, exp, (arith.DivfOp, 1, ("sum", exp))
    is_plain = set(load.axes) <= set(kernel.axes)
    return load if is_plain and spelled(kernel.yielded[0]) == expected else None


class RecomputeMask(Rewrite):
    """Inlines a mask or a bias that is made from smaller tensors into the attention's scores."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, kernel: MapOp, rewriter: PatternRewriter) -> None:
        if isinstance(attention := kernel.product, AttentionOp):
            while found := _next_mask(kernel, attention):
                mask, load = found
                inline(mask, [load], rewriter)


def _next_mask(kernel: MapOp, attention: AttentionOp) -> tuple[MapOp, LoadOp] | None:
    for op in attention.block.ops:
        if isinstance(op, LoadOp) and op is not attention.rhs and len(op.axes) > 1:
            mask = op.source.owner
            if isinstance(mask, MapOp) and _is_outer_product(mask) and fits_into(mask, kernel):
                return mask, op
    return None


def _is_outer_product(kernel: MapOp, levels: int = _MOST_KERNELS_IN_A_MASK) -> bool:
    """Whether `kernel` is cheap arithmetic on tensors of fewer axes, or on other such kernels."""
    for op in kernel.block.ops:
        if op.regions or op.dialect_name() not in ("arith", "kernel"):
            return False
        if isinstance(op, LoadOp) and len(op.axes) >= len(proper_axes(kernel)):
            inner = op.source.owner
            if not (levels and isinstance(inner, MapOp) and _is_outer_product(inner, levels - 1)):
                return False
    return True


class GatherBiasOnce(Rewrite):
    """attention (j) { ... bias[i, j, h] }  ->  t = map (h, j, i) { bias[i, j, h] }, ... t[h, j, i]

    A bias with its heads last is contiguous along neither keys nor queries. If many samples or
    windows share it, it is copied to where a vector of queries can load it.
    """

    @op_type_rewrite_pattern
    def match_and_rewrite(self, kernel: MapOp, rewriter: PatternRewriter) -> None:
        attention = kernel.product
        if not isinstance(attention, AttentionOp) or not (roles := ProductAxes.of(kernel)).rows:
            return
        axes, inner = Axes(), [attention.axes[0], roles.rows[-1]]
        outer = [*roles.batch, *roles.rows[:-1]]
        for bias in [op for op in attention.block.ops if isinstance(op, LoadOp)]:
            order = [*(axis for axis in outer if axis in bias.axes), *inner]
            if set(bias.axes) != set(order) or bias.padded or bias is attention.rhs:
                continue
            if any(axes.offset(bias).stride(axes[axis]) == 1 for axis in inner):
                continue
            is_shared = at_most(_FEWEST_SHARERS, count_points(set(outer) - set(order)))
            if not is_shared or not at_most(count_points(order), bias.source_type.elements):
                continue
            b = KernelBuilder(rewriter, kernel)

            def element(*i: Expr) -> Scalar:
                return Tensor(b, bias.source)[bias.index(dict(zip(order, i, strict=True)))]

            copy = b.map(list(map(extent_of, order)), element, bias.source_type.dtype).value
            index = [axes[axis] for axis in order]
            rewriter.replace(bias, bias.redirected(copy, index, axes.by_variable))


class FuseAttention(FusionPass):
    name = "fuse-attention"
    REWRITES = (JoinAroundSoftmax, RecomputeMask, GatherBiasOnce)
