"""lower-to-kernels: each `aten` op becomes the kernels that its entry in the table builds."""

from collections.abc import Hashable

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern

from ...dialects import aliases
from ...dialects.aten.call import AtenOp, map_leaves
from ...dialects.tensor import type_of
from ..compilation import Compilation
from ..rewriting import Rewrite, RewritePass
from .builder import KernelBuilder, Tensor
from .operators import LOWERINGS
from .operators.placements import MOST_PARTS_TO_SELECT


class ExtendConcatenation(Rewrite):
    """y = cat(a, b, ..., m); z = cat(a, b, ..., m, n)  ->  z = cat(y, n)

    In a DenseNet each layer joins all earlier ones, and a kernel for each part would make the code
    grow with the square of the depth. Such a `y` is stored anyway, and the same bytes are copied.
    """

    def __init__(self, compilation: Compilation, stage: str) -> None:
        super().__init__(compilation, stage)
        self._joined: dict[Hashable, SSAValue] = {}

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: AtenOp, rewriter: PatternRewriter) -> None:
        if op.name != "aten.cat" or len(op.operands) <= MOST_PARTS_TO_SELECT:
            return
        parts, dim, result = tuple(op.operands), op.arguments["dim"], op.result
        place = op.parent, dim, result.type.dtype
        prefixes = (parts[:n] for n in range(len(parts) - 1, MOST_PARTS_TO_SELECT, -1))
        if prefix := next((x for x in prefixes if (place, x) in self._joined), None):
            shorter = [self._joined[place, prefix], *parts[len(prefix) :]]
            rewriter.replace(op, new := type(op)(result.type, tensors=shorter, dim=dim))
            result = new.result
        self._joined[place, parts] = result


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
    """The value that replaces `result`: `tensor`, or a copy of it in the result's dtype.

    A formula on halves gives float32, which is rounded once, here. One with nothing to do gives its
    operand, which is copied if the graph goes on to overwrite it.
    """
    dtype = type_of(result).dtype
    will_do = tensor.dtype is dtype and not aliases.overwrites(tensor.value)
    return (tensor if will_do else tensor.copy(dtype)).value


class LowerToKernels(RewritePass):
    name = "lower-to-kernels"
    REWRITES = (ExtendConcatenation, LowerOperator)
