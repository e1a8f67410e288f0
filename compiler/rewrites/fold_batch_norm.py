"""fold-batch-norm: a BatchNorm's scale and shift move into the weights before it.

%p = aten.linear %x, %w, %b
%y, ... = aten._native_batch_norm_legit_no_training %p, ...
                                            ->  %y = aten.linear %x, %w.folded, %b.folded
"""

import numpy as np
from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern

from ...dialects.aten import BatchNormOp, LinearOp
from ...lowering.compilation import weight_name
from ...lowering.rewriting import Rewrite, RewritePass


class FoldIntoLinear(Rewrite):
    """batch_norm(linear(x, W, b))  ->  linear(x, W * s, (b - mean) * s + beta)

    Here s = gamma / sqrt(var + eps). All of it is computed in float64 and rounded once.
    """

    @op_type_rewrite_pattern
    def match_and_rewrite(self, norm: BatchNormOp, rewriter: PatternRewriter) -> None:
        linear = norm.input.owner
        if not isinstance(linear, LinearOp) or any(extra.uses for extra in norm.outputs[1:]):
            return
        if linear.result.type.rank != 2:
            return self.decline(norm, "it scales axis 1, but the Linear writes the last axis")
        if not linear.result.has_one_use():
            return self.decline(norm, "the Linear's result is also used unnormalised")
        if any(self.weights.of(x) is None for x in (*linear.inputs[1:], *norm.inputs[1:])):
            return self.decline(norm, "a parameter is not constant")

        dtype = linear.result.type.dtype.numpy
        with np.errstate(all="ignore"):
            scale = self._wide(norm.weight, 1) / np.sqrt(self._wide(norm.running_var) + norm.eps)
            centred = self._wide(linear.bias) - self._wide(norm.running_mean)
            weight = (self._wide(linear.weight) * scale[:, None]).astype(dtype)
            bias = (centred * scale + self._wide(norm.bias)).astype(dtype)
        if not (np.isfinite(weight).all() and np.isfinite(bias).all()):
            return self.decline(norm, "the folded weights would not be finite")

        name = weight_name(linear.weight).removesuffix(".weight")
        new_weight = rewriter.insert(self.weights.add(f"{name}.folded_weight", weight)).result
        new_bias = rewriter.insert(self.weights.add(f"{name}.folded_bias", bias)).result
        folded = LinearOp(linear.result.type, input=linear.input, weight=new_weight, bias=new_bias)
        folded.location, folded.result.name_hint = linear.location, linear.result.name_hint
        self.report(norm, f"folded into {weight_name(linear.weight)}")
        rewriter.replace(norm, folded, [folded.result, None, None])

    def _wide(self, parameter: SSAValue | None, absent: float = 0) -> np.ndarray:
        return np.asarray(absent if parameter is None else self.weights.of(parameter), np.float64)


class FoldBatchNorm(RewritePass):
    name = "fold-batch-norm"
    REWRITES = (FoldIntoLinear,)
