"""lower-to-kernels: each `aten` op becomes the kernels that its entry in the table builds."""

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern

from ..dialects.aten.call import AtenOp, map_leaves
from ..dialects.tensor import type_of
from .kernel_builder import KernelBuilder, Tensor
from .operators import LOWERINGS
from .rewriting import Rewrite, RewritePass


class LowerOperator(Rewrite):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: AtenOp, rewriter: PatternRewriter) -> None:
        b = KernelBuilder(rewriter, op)
        rewriter.name_hint = op.result.name_hint
        arguments = {
            name: map_leaves(value, lambda x: Tensor(b, x) if isinstance(x, SSAValue) else x)
            for name, value in op.arguments.items()
        }
        built = LOWERINGS[op.name].build(b, **arguments)
        tensors = [built] if isinstance(built, Tensor) else built
        rewriter.replace(op, [], list(map(_in_dtype_of, op.results, tensors)))


def _in_dtype_of(result: SSAValue, tensor: Tensor) -> SSAValue:
    """A formula on halves gives float32, which is rounded once, here."""
    dtype = type_of(result).dtype
    return (tensor if tensor.dtype is dtype else tensor.copy(dtype)).value


class LowerToKernels(RewritePass):
    name = "lower-to-kernels"
    REWRITES = (LowerOperator,)
