"""fold-batch-norm: a scale and a shift for each channel move into the product beside them.

    %p = aten.linear %x, %w, %b
    %y, ... = aten._native_batch_norm_legit_no_training %p, ...
                                            ->  %y = aten.linear %x, %w.folded, %b.folded

With s = gamma / sqrt(var + eps), the weight becomes W * s and the bias (b - mean) * s + beta.
All that folds into one product is gathered first, computed in float64 and rounded once.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern

from ...dialects import aten
from ...dialects.aten import BatchNormOp, ConvolutionOp, LinearOp
from ...dialects.index import Expr, Shape
from ...dialects.tensor import DType, TensorType, shape_of
from ...lowering.rewriting import RewritePass, other_users
from ..analysis.affine import Affine, ArithmeticOp, NormOp, affine_of, obstacle, scales_or_shifts
from ..analysis.rounding import rounded, spacing, widened
from ..analysis.views import (
    RearrangingOp,
    any_index,
    can_follow,
    index_in_input,
    index_in_result,
    rearrangements,
    users,
)
from .base import AtenRewrite, in_place_of

Product: TypeAlias = LinearOp | ConvolutionOp

# A Linear that takes in the BatchNorm before it sums inputs that are not centred, and cancels their
# mean afterwards. A mean of this many deviations costs three bits.
MOST_DEVIATIONS_OFF_CENTRE = 8
_TOO_FAR = "too many views lie between it and the product"


@dataclass(frozen=True)
class _Channel:
    """A product's input or output features: a variable for one of them, and their number."""

    product: Product
    index: Expr
    count: Expr


@dataclass(frozen=True)
class _Step:
    op: NormOp | ArithmeticOp
    operand: int
    """The position in `op.operands` of the tensor that is scaled and shifted."""
    affine: Affine


class FoldIntoProduct(AtenRewrite):
    """norm(linear(norm(x), W, b)) * c + d  ->  linear(x, W', b'), and likewise after a convolution

    Reshapes and permutes may lie between, as long as each channel meets one scale and one shift.
    """

    @op_type_rewrite_pattern
    @np.errstate(all="ignore")
    def match_and_rewrite(self, product: Product, rewriter: PatternRewriter) -> None:
        before, after = list(self._steps_before(product))[::-1], list(self._steps_after(product))
        if not before and not after:
            return
        dtype, name = product.result.type.dtype, self.layer_name(product.weight)
        weight, bias = self._folded(product, before, after)
        new_weight, new_bias = rounded(weight, dtype), rounded(bias, dtype)
        if loss := _loss(weight, new_weight, new_bias, by_input=bool(before)):
            for step in before + after:
                self.decline(step.op, f"the folded weights would {loss} in {dtype.value}")
            return

        arguments = product.arguments
        if any(np.any(step.affine.scale != 1) for step in before + after):
            new_weight = new_weight.reshape([n.evaluate({}) for n in shape_of(product.weight)])
            arguments["weight"] = self.weight(f"{name}.folded_weight", new_weight, rewriter)
        if product.bias is not None or bias.any():
            arguments["bias"] = self.weight(f"{name}.folded_bias", new_bias, rewriter)
        folded = type(product)(product.result.type, **arguments)
        rewriter.replace(
            product, in_place_of(product, folded, (step.op for step in before + after))
        )
        for step in before + after:
            self.report(op := step.op, f"folded {_name_of(op)} into {name}")
            rewriter.replace(op, [], [op.operands[step.operand], *[None] * len(op.results[1:])])

    def decline(self, op: Operation, reason: str) -> None:
        super().decline(op, f"{_name_of(op)} stays, since {reason}")

    def _steps_after(self, product: Product) -> Iterator[_Step]:
        value, at = product.result, any_index(product.result)
        axis = -1 if isinstance(product, LinearOp) else 1
        channel = _Channel(product, at[axis], shape_of(value)[axis])
        while (op := value.get_user_of_unique_use()) is not None and can_follow(at):
            if isinstance(op, RearrangingOp):
                value, at = op.result, index_in_result(op, at)
            elif step := self._step(op, value, at, channel):
                yield step
                value = step.op.result
            else:
                return
        for view in (views := rearrangements(value)):
            for op in (x for x in users(view) if scales_or_shifts(x, view, self.constants)):
                others = other_users(views, op)
                self.decline(op, f"the product is also used by {others}" if others else _TOO_FAR)

    def _steps_before(self, product: Product) -> Iterator[_Step]:
        """The BatchNorms that fold into the product's input, nearest first.

        A convolution has none, since its padding would not be shifted.
        """
        if not isinstance(product, LinearOp):
            return
        value, at, between = product.input, any_index(product.input), list[SSAValue]()
        channel = _Channel(product, at[-1], shape_of(value)[-1])
        while isinstance(op := value.owner, RearrangingOp | NormOp) and can_follow(at):
            between.append(value)
            value = op.input
            if isinstance(op, RearrangingOp):
                at = index_in_input(op, at)
            elif not all(x.has_one_use() for x in between):
                others = other_users(between, product) or "the Linear, twice"
                return self.decline(op, f"its result is also used by {others}")
            elif (step := self._step(op, value, at, channel)) is None:
                return
            elif self._deviations_off_centre(op) > MOST_DEVIATIONS_OFF_CENTRE:
                return self.decline(op, "its mean is so large that the Linear's sums would cancel")
            else:
                yield step

    def _step(self, op: Operation, x: SSAValue, at: Shape, channel: _Channel) -> _Step | None:
        if not scales_or_shifts(op, x, self.constants):
            return None
        if reason := obstacle(op, x, self.constants):
            return self.decline(op, reason)
        if not all(parameter in self.constants for parameter in channel.product.inputs[1:]):
            return self.decline(op, "a parameter of the product is not constant")
        affine = affine_of(op, x, self.constants)
        if (affine := affine.per_channel(at, channel.index, channel.count)) is None:
            varies = "scales axis 1, which" if isinstance(op, NormOp) else "varies along what"
            return self.decline(op, f"it {varies} is not the product's channel axis")
        return _Step(op, list(op.operands).index(x), affine)

    def _deviations_off_centre(self, norm: NormOp) -> float:
        assert isinstance(norm, BatchNormOp)
        mean, variance = map(self.constants.wide, (norm.running_mean, norm.running_var))
        return np.sqrt(np.sum(mean * mean / (variance + norm.eps)) / len(mean))

    def _folded(
        self, product: Product, before: list[_Step], after: list[_Step]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The weight and the bias in float64, with all steps folded in.

        The weight has the shape [group, input, output, rest]. Only a transposed convolution uses
        all four axes.
        """
        weight, bias = self.constants.wide(product.weight), self.constants.wide(product.bias)
        for step in reversed(before):
            weight, bias = weight * step.affine.scale, bias + weight @ step.affine.shift
        grouped = 1, 1, len(weight)
        if isinstance(product, ConvolutionOp) and product.transposed:
            grouped = product.groups, len(weight) // product.groups, weight.shape[1]
        weight = weight.reshape(*grouped, weight.size // max(math.prod(grouped), 1))
        for step in after:
            weight = weight * step.affine.scale.reshape(grouped[0], 1, grouped[2], 1)
            bias = bias * step.affine.scale + step.affine.shift
        return weight, bias


def _name_of(op: Operation) -> str:
    return "BatchNorm" if isinstance(op, NormOp) else op.name


def _loss(exact: np.ndarray, weight: np.ndarray, bias: np.ndarray, by_input: bool) -> str | None:
    """How rounding damages the folded weight or bias, or None if it does not.

    A weight may underflow harmlessly beside a larger one of its own channel.
    """
    error = abs(widened(weight) - exact)
    if not np.isfinite(error).all() or not np.isfinite(widened(bias)).all():
        return "not be finite"
    for others in [(1, 3), (2,)][: 1 + by_input]:
        largest = abs(exact).max(others, keepdims=True, initial=0)
        if np.any(error > spacing(DType.of(weight)) * largest):
            return "underflow"
    return None


class ScaleAndShift(AtenRewrite):
    """norm(product)  ->  product * s + t, for a BatchNorm along an axis that the weights lack

    fuse-epilogues then applies both to the product's tiles.
    """

    @op_type_rewrite_pattern
    @np.errstate(all="ignore")
    def match_and_rewrite(self, norm: BatchNormOp, rewriter: PatternRewriter) -> None:
        value = norm.input
        while value.has_one_use() and isinstance(value.owner, RearrangingOp):
            value = value.owner.input
        if not value.has_one_use() or not isinstance(product := value.owner, Product):
            return
        if obstacle(norm, norm.input, self.constants):
            return
        if not all(parameter in self.constants for parameter in product.inputs[1:]):
            return
        type, affine = norm.result.type, affine_of(norm, norm.input, self.constants)
        wide = TensorType.of(type.dtype.computed, type.shape)
        scale, shift = rounded(affine.scale, wide.dtype), rounded(affine.shift, wide.dtype)
        if not np.isfinite([scale, shift]).all():
            return

        name = self.constants.name(norm.running_var).removesuffix(".running_var")
        last = norm.input
        for kind, role, array in ((aten.MulOp, "scale", scale), (aten.AddOp, "shift", shift)):
            factor = self.weight(f"{name}.{role}", array, rewriter)
            last = rewriter.insert(kind(wide, input=last, other=factor)).result
            last.name_hint = role
        if wide != type:
            last = rewriter.insert(aten.ToCopyOp(type, input=last)).result
        self.report(norm, "BatchNorm became a scale and a shift, for the product's epilogue")
        rewriter.replace(norm, [], [last, None, None])


class FoldBatchNorm(RewritePass):
    name = "fold-batch-norm"
    REWRITES = (FoldIntoProduct, ScaleAndShift)
