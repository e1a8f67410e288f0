"""Adds a rewrite of your own: x * sigmoid(x) -> silu(x)."""

import torch
from xdsl.ir import Operation
from xdsl.pattern_rewriter import PatternRewriter

import stepwell
from stepwell.passes import Rewrite, RewritePass, aten


class JoinGate(Rewrite):
    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, aten.mul) or len(op.operands) != 2:
            return
        x, gate = op.input, op.other.owner
        if not isinstance(gate, aten.sigmoid):
            return
        if gate.input is not x:
            return self.decline(op, "the gate is computed from another tensor")
        self.report(op, "x * sigmoid(x) became silu(x)")
        rewriter.replace(op, aten.silu(op.result.type, input=x))


class FormSilu(RewritePass):
    name = "form-silu"
    REWRITES = (JoinGate,)


def model(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return x * x.sigmoid() + y * x.sigmoid()


inputs = torch.randn(4, 8), torch.randn(4, 8)
f = stepwell.compile(model, inputs, passes=[FormSilu()])
print(f.stages["form-silu"], *f.remarks, f.verify(*inputs), sep="\n")
