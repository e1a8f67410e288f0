"""Adds a pass on the kernel level: x / 8 -> x * 0.125, wherever fusion has put the division."""

import math

import torch
from xdsl.dialects import arith
from xdsl.dialects.builtin import FloatAttr
from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern

import stepwell
from stepwell.passes import KernelPass, Rewrite


class MultiplyByReciprocal(Rewrite):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: arith.DivfOp, rewriter: PatternRewriter) -> None:
        constant = op.rhs.owner
        if not isinstance(constant, arith.ConstantOp):
            return
        mantissa, exponent = math.frexp(divisor := constant.value.value.data)
        if abs(mantissa) != 0.5 or abs(exponent) > 100:
            return self.decline(op, f"the reciprocal of {divisor} may not be exact")
        self.report(op, f"multiplied by 1 / {divisor}")
        reciprocal = arith.ConstantOp(FloatAttr(1 / divisor, constant.value.type))
        rewriter.replace(op, [reciprocal, arith.MulfOp(op.lhs, reciprocal)])


class AvoidDivision(KernelPass):
    name = "avoid-division"
    REWRITES = (MultiplyByReciprocal,)


def model(x: torch.Tensor) -> torch.Tensor:
    return x.mean(-1) + x[:, :5].mean(-1)


x = torch.randn(4, 8)
f = stepwell.compile(model, x, passes=[AvoidDivision()])
print(f.stages["avoid-division"], *f.remarks, f.verify(x), sep="\n")
