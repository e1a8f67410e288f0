"""form-linear: the ops that export spells a Linear with become one again.

%rows = aten.view %x, size = [batch * seq, 384]
%t = aten.permute %w, dims = [1, 0]
%p = aten.addmm %b, %rows, %t
%y = aten.view %p, size = [batch, seq, 1536]      ->  %y = aten.linear %x, %w, %b
"""

from dataclasses import dataclass

from xdsl.ir import Block, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern

from ...dialects import aten
from ...dialects.aten import AddmmOp, AddOp, BmmOp, LinearOp, MmOp
from ...dialects.aten.call import Number
from ...dialects.graph import StoredOp
from ...dialects.index import Expr, Shape, flatten
from ...dialects.tensor import shape_of, type_of
from ...lowering.rewriting import RewritePass, other_users
from ..analysis.views import any_index, earlier_form, is_per_column, reshaped_from, sources
from .base import AtenRewrite, in_place_of, permuted, reshaped, with_shape


@dataclass(frozen=True)
class _Matrix:
    """A tensor whose elements, in order, are a product's right factor or its transpose."""

    holder: SSAValue
    shape: Shape
    is_transposed: bool

    @staticmethod
    def behind(factor: SSAValue) -> "_Matrix | None":
        (depth, features), at = shape_of(factor)[-2:], any_index(factor)
        k, n = at[-2:]
        for holder, index in reversed(list(sources(factor, at))):
            if type_of(holder).elements == depth * features:
                offset = flatten(index, shape_of(holder))
                if offset == n * depth + k:
                    return _Matrix(holder, (features, depth), is_transposed=True)
                if offset == k * features + n:
                    return _Matrix(holder, (depth, features), is_transposed=False)
        return None


class _FormsLinear(AtenRewrite):
    def bias(
        self, addend: SSAValue, factor: Number, weight: SSAValue, rewriter: PatternRewriter
    ) -> SSAValue:
        """`addend * factor` as a bias vector, with one value for each output feature."""
        bias = reshaped(addend, [type_of(addend).elements], rewriter)
        features = shape_of(weight)[:1]
        if shape_of(bias) != features:
            expand = aten.ExpandOp(with_shape(bias, features), input=bias, size=features)
            bias = rewriter.insert(expand).result
        if factor != 1:
            bias = rewriter.insert(aten.MulOp(type_of(bias), input=bias, other=factor)).result
        return self.stored(bias, "bias", rewriter)


class FormFromProduct(_FormsLinear):
    """addmm(b, x, permute(W))  ->  linear(x, W, b), and likewise mm, bmm and an untransposed W"""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: AddmmOp | MmOp | BmmOp, rewriter: PatternRewriter) -> None:
        input, type = op.mat1 if isinstance(op, AddmmOp) else op.input, op.result.type
        if self._is_stored(input) and not self._is_stored(op.mat2):
            return self.decline(op, "the weight is the left factor")
        if not self._is_stored(op.mat2) and not isinstance(_viewed_by(op.mat2).owner, Block):
            return
        if (matrix := _Matrix.behind(op.mat2)) is None:
            return self.decline(op, "the right factor differs between batches")

        addend, alpha, beta = None, 1, 1
        if isinstance(op, AddmmOp):  # a beta of 0 drops the addend, NaNs and all
            addend, alpha, beta = None if op.beta == 0 else op.input, op.alpha, op.beta
        if alpha == 0 or isinstance(alpha, Expr) or isinstance(beta, Expr):
            return self.decline(op, "alpha is 0, or a factor is a dynamic size")
        is_bias = addend is not None and alpha == 1 and is_per_column(addend, type.shape[-1])
        is_one_op = alpha == 1 if addend is None else is_bias and beta == 1
        if type.dtype.is_half and not is_one_op:
            return self.decline(op, f"its parts would each be rounded to {type.dtype.value}")

        weight, bias = self._weight(matrix, rewriter), None
        if addend is not None and is_bias:
            bias, addend = self.bias(addend, beta, weight, rewriter), None
        linear = LinearOp(type, input=input, weight=weight, bias=bias)
        last = rewriter.insert(in_place_of(op, linear))
        if alpha != 1:
            last = rewriter.insert(aten.MulOp(type, input=last.result, other=alpha))
        if addend is not None:
            last = rewriter.insert(AddOp(type, input=last.result, other=addend, alpha=beta))
        self.report(op, f"{op.name} became aten.linear")
        rewriter.replace(op, [], [last.result])

    def _is_stored(self, value: SSAValue) -> bool:
        whole = _viewed_by(value)
        return isinstance(whole.owner, StoredOp) or whole in self.constants

    def _weight(self, matrix: _Matrix, rewriter: PatternRewriter) -> SSAValue:
        weight = reshaped(matrix.holder, matrix.shape, rewriter)
        if matrix.is_transposed:
            return self.stored(weight, "part", rewriter)
        return self.stored(permuted(weight, [1, 0], rewriter), "T", rewriter)


def _viewed_by(value: SSAValue) -> SSAValue:
    while isinstance(value.owner, aten.AliasingOp | aten.CloneOp):
        value = value.owner.input
    return value


def _linear_behind(value: SSAValue) -> tuple[LinearOp, list[SSAValue]] | None:
    """The Linear whose rows `value` regroups, and the tensors from `value` back to its result."""
    forms = reshaped_from(value)
    linear = forms[-1].owner
    if isinstance(linear, LinearOp) and shape_of(value)[-1:] == shape_of(linear.weight)[:1]:
        return linear, forms
    return None


class AbsorbReshapes(AtenRewrite):
    """view(linear(view(x)))  ->  linear(x), where the views only merge and split leading axes"""

    @op_type_rewrite_pattern
    def match_and_rewrite(
        self, op: aten.ReshapeOp | aten.PermuteOp, rewriter: PatternRewriter
    ) -> None:
        if not (found := _linear_behind(op.result)):
            return
        (linear, (_, *forms)), type = found, op.result.type
        input = earlier_form(linear.input, (*type.shape[:-1], shape_of(linear.weight)[1]))
        if input is not None and all(form.has_one_use() for form in forms):
            whole = LinearOp(type, input=input, weight=linear.weight, bias=linear.bias)
            rewriter.replace(op, in_place_of(linear, whole))


class AbsorbBias(_FormsLinear):
    """linear(x, W) + b  ->  linear(x, W, b), in either order of the operands"""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, add: AddOp, rewriter: PatternRewriter) -> None:
        if len(add.inputs) != 2:
            return
        for sums, addend in [add.inputs, add.inputs[::-1]][: 2 if add.alpha == 1 else 1]:
            if not (found := _linear_behind(sums)) or found[0].bias is not None:
                continue
            (linear, forms), type = found, type_of(sums)
            if not is_per_column(addend, type.shape[-1]):
                self.decline(add, "the addend varies by row, so it is no bias")
            elif add.result.type != type or type_of(addend).dtype is not type.dtype:
                self.decline(add, "the addend changes the rank or the dtype, so it is no bias")
            elif not all(form.has_one_use() for form in forms):
                self.decline(add, f"the product is also used by {other_users(forms, add)}")
            else:
                bias = self.bias(addend, add.alpha, linear.weight, rewriter)
                biased = LinearOp(linear.result.type, **linear.arguments | {"bias": bias})
                result = rewriter.insert(in_place_of(linear, biased, [add])).results[0]
                self.report(add, "aten.add became the bias of aten.linear")
                return rewriter.replace(add, [], [reshaped(result, type.shape, rewriter)])


class FormLinear(RewritePass):
    name = "form-linear"
    REWRITES = (FormFromProduct, AbsorbReshapes, AbsorbBias)
