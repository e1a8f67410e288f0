"""lower-to-kernels: each `aten` op becomes the kernels that its entry in the table builds."""

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern

from ..dialects import aliases
from ..dialects.aten.call import AtenOp, map_leaves
from ..dialects.tensor import type_of
from .kernel_builder import KernelBuilder, Tensor
from .operators import LOWERINGS
from .rewriting import Rewrite, RewritePass


class LowerOperator(Rewrite):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: AtenOp, rewriter: PatternRewriter) -> None:
        b = KernelBuilder(rewriter, op, self.weights)
        rewriter.name_hint = op.result.name_hint
        arguments = {
            name: map_leaves(value, lambda x: Tensor(b, x) if isinstance(x, SSAValue) else x)
            for name, value in op.arguments.items()
        }
        built = LOWERINGS[op.name].build(b, **arguments)
        tensors = [built] if isinstance(built, Tensor) else built
        rewriter.replace(op, [], list(map(_standing_for, op.results, tensors)))


def _standing_for(result: SSAValue, tensor: Tensor) -> SSAValue:
    """A formula on halves gives float32, which is rounded once, here.

    One with nothing to do gives its operand, which the graph may go on to overwrite.
    """
    dtype = type_of(result).dtype
    will_do = tensor.dtype is dtype and not aliases.overwrites(tensor.value)
    return (tensor if will_do else tensor.copy(dtype)).value


class LowerToKernels(RewritePass):
    name = "lower-to-kernels"
    REWRITES = (LowerOperator,)
