"""decompose-softmax: softmax becomes primitive ops, which fuse-rows later joins in one kernel.

    softmax(x)      ->  e * reciprocal(sum(e)),  where e = exp(x - max(x))
    log_softmax(x)  ->  (x - max(x)) - log(sum(e))

Without the max, exp overflows above 88. The log of the quotient would underflow. Half types are
computed in float32, and rounded at the end.
"""

from typing import Any

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern

from ...dialects import aten
from ...dialects.aten.call import AtenOp
from ...dialects.index import at_most
from ...dialects.tensor import TensorType
from ...lowering.rewriting import Rewrite, RewritePass


class ExpandSoftmax(Rewrite):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: aten.AnySoftmaxOp, rewriter: PatternRewriter) -> None:
        full = TensorType.of(op.result.type.dtype.computed, op.result.type.shape)
        axes = aten.reduced_axes(full.rank, op.dim)
        if not all(at_most(1, full.shape[axis]) for axis in axes):
            return self.decline(op, "its axis may be empty, and would then have no max")
        row = TensorType.of(full.dtype, aten.reduced_shape(full.shape, axes, keepdim=True))

        def emit(name: str, kind: type[AtenOp], type: TensorType, **arguments: Any) -> SSAValue:
            result = rewriter.insert(kind(type, **arguments)).result
            result.name_hint = name
            return result

        x = op.input if op.input.type == full else emit("wide", aten.ToCopyOp, full, input=op.input)
        top = emit("max", aten.AmaxOp, row, input=x, dim=axes, keepdim=True)
        shifted = emit("shifted", aten.SubOp, full, input=x, other=top)
        exp = emit("exp", aten.ExpOp, full, input=shifted)
        total = emit("total", aten.SumOp, row, input=exp, dim=axes, keepdim=True)
        if isinstance(op, aten.LogSoftmaxOp):
            last = aten.SubOp(full, input=shifted, other=emit("log", aten.LogOp, row, input=total))
        else:
            last = aten.MulOp(
                full, input=exp, other=emit("scale", aten.ReciprocalOp, row, input=total)
            )
        if full != op.result.type:
            last = aten.ToCopyOp(op.result.type, input=rewriter.insert(last).result)
        self.report(op, f"decomposed {op.name} along axis {op.dim}")
        rewriter.replace(op, last)


class DecomposeSoftmax(RewritePass):
    name = "decompose-softmax"
    REWRITES = (ExpandSoftmax,)
