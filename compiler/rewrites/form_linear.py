"""form-linear: the ops that export spells a Linear with become one again.

%rows = aten.view %x, size = [batch * seq, 384]
%t = aten.permute %w, dims = [1, 0]
%p = aten.addmm %b, %rows, %t
%y = aten.view %p, size = [batch, seq, 1536]      ->  %y = aten.linear %x, %w, %b
"""

from xdsl.ir import BlockArgument, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern

from ...dialects.aten import AddmmOp, LinearOp, MmOp, PermuteOp, ViewOp
from ...dialects.graph import WeightOp
from ...dialects.tensor import shape_of
from ...lowering.compilation import weight_name
from ...lowering.rewriting import Rewrite, RewritePass


class FormFromProduct(Rewrite):
    """addmm(b, x, permute(W))  ->  linear(x, W, b), and likewise mm and a W stored untransposed"""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: AddmmOp | MmOp, rewriter: PatternRewriter) -> None:
        weight, stored = _under_transpose(op.mat2), self.weights.of(op.mat2)
        if weight is None and stored is None:
            return
        input, bias = (op.mat1, op.input) if isinstance(op, AddmmOp) else (op.input, None)
        if isinstance(op, AddmmOp) and (op.alpha != 1 or op.beta != 1):
            return self.decline(op, "alpha or beta is not 1")
        if bias is not None and shape_of(bias) != op.result.type.shape[1:]:
            return self.decline(op, "the addend is not one value for each column")

        if weight is None:
            assert stored is not None
            weight = rewriter.insert(self.weights.add(f"{weight_name(op.mat2)}.T", stored.T)).result
        self.report(op, f"{op.name} became aten.linear")
        rewriter.replace(op, LinearOp(op.result.type, input=input, weight=weight, bias=bias))


def _under_transpose(value: SSAValue) -> SSAValue | None:
    """W, if `value` is the transpose of a weight or of an input."""
    if isinstance(permute := value.owner, PermuteOp) and permute.order == (1, 0):
        if isinstance(permute.input, BlockArgument) or isinstance(permute.input.owner, WeightOp):
            return permute.input
    return None


class AbsorbViews(Rewrite):
    """view(linear(view(x)))  ->  linear(x), where the views only merge and split leading axes"""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, split: ViewOp, rewriter: PatternRewriter) -> None:
        linear = split.input.owner
        if not isinstance(linear, LinearOp) or not linear.result.has_one_use():
            return
        merge = linear.input.owner
        if not isinstance(merge, ViewOp):
            return
        features, depth = shape_of(linear.weight)
        rows = split.result.type.shape[:-1]
        if shape_of(merge.input) != (*rows, depth) or split.result.type.shape != (*rows, features):
            return
        whole = LinearOp(
            split.result.type, input=merge.input, weight=linear.weight, bias=linear.bias
        )
        whole.location, whole.result.name_hint = linear.location, linear.result.name_hint
        rewriter.replace(split, whole)


class FormLinear(RewritePass):
    name = "form-linear"
    REWRITES = (FormFromProduct, AbsorbViews)
