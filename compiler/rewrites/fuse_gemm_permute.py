"""fuse-gemm-permute: a product stores its result straight into the layout that is wanted next.

%p = aten.linear %x, %w, %b
%v = aten.view %p, size = [batch, seq, 12, 64]
%y = aten.permute %v, dims = [0, 2, 1, 3]
             ->  %y = aten.gemm_permute %x, %w, %b, size = [batch, seq, 12, 64], dims = ...
"""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from xdsl.ir import OpResult, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern

from ...dialects import aten
from ...dialects.aten import AddmmOp, BmmOp, GemmPermuteOp, LinearOp, MmOp, PermuteOp, ReshapeOp
from ...dialects.aten.call import AtenOp
from ...dialects.tensor import shape_of, type_of
from ...lowering.rewriting import RewritePass, other_users
from ..analysis.views import is_per_column, reshaped_from
from .base import AtenRewrite, in_place_of, reshaped, with_shape

_PRODUCTS = LinearOp | MmOp | BmmOp | AddmmOp


@dataclass
class _Path:
    """The ops before a permute: a product, a bias, an activation, and any reshapes between."""

    start: SSAValue
    intermediates: list[SSAValue] = field(default_factory=list)
    activation: tuple[Any, ...] = ()
    bias: SSAValue | None = None

    @staticmethod
    def to(permute: PermuteOp) -> "_Path":
        path = _Path(permute.input)
        path._go_back_to(permute.input)
        if isinstance(op := path.start.owner, aten.PointwiseOp) and _is_activation(op):
            path.activation = op.name.removeprefix("aten."), *list(op.arguments.values())[1:]
            path._go_back_to(op.inputs[0])
        if isinstance(add := path.start.owner, aten.AddOp) and len(add.inputs) == 2:
            for product, addend in (add.inputs, add.inputs[::-1]):
                if _adds_a_bias(add, product, addend):
                    path.bias = addend
                    path._go_back_to(product)
                    break
        return path

    def _go_back_to(self, value: SSAValue) -> None:
        self.intermediates += reshaped_from(value)
        self.start = self.intermediates[-1]


def _is_activation(op: AtenOp) -> bool:
    """Whether `op` takes only one tensor and numbers, and keeps its type: relu, `x * 0.125`."""
    first = next(iter(op.arguments.values()))
    return list(op.inputs) == [first] and op.result.type == first.type


def _adds_a_bias(add: aten.AddOp, sums: SSAValue, addend: SSAValue) -> bool:
    product, type = reshaped_from(sums)[-1].owner, add.result.type
    if not isinstance(product, LinearOp | MmOp | BmmOp) or len(product.inputs) != 2:
        return False
    if add.alpha != 1 or sums.type != type or type_of(addend).dtype is not type.dtype:
        return False
    columns = product.result.type.shape[-1]
    return type.shape[-1:] == (columns,) and is_per_column(addend, columns)


class CutPackedProduct(AtenRewrite):
    """split(linear(x, W))  ->  linear(x, W[:n]), linear(x, W[n:]), if each part is then permuted

    GPT-2 computes Q, K and V like this. merge-linears joins them again, in their new layout.
    """

    @op_type_rewrite_pattern
    def match_and_rewrite(self, split: aten.SplitOp, rewriter: PatternRewriter) -> None:
        linear, rank = split.input.owner, type_of(split.input).rank
        if not isinstance(linear, LinearOp) or split.dim % rank != rank - 1:
            return
        if not all(_leads_to_a_permute(part) for part in split.results):
            return
        if not linear.result.has_one_use():
            others = other_users([linear.result], split)
            return self.decline(split, f"the product is also used by {others}")

        def cut(parameter: SSAValue | None, start: Any, end: Any) -> SSAValue | None:
            if parameter is None:
                return None
            type = with_shape(parameter, [end - start, *shape_of(parameter)[1:]])
            rows = rewriter.insert(aten.SliceOp(type, input=parameter, start=start, end=end))
            return self.stored(rows.result, "part", rewriter)

        ends, parts = [0, *accumulate(split.split_sizes)], []
        for part, start, end in zip(split.outputs, ends, ends[1:], strict=False):
            weight, bias = cut(linear.weight, start, end), cut(linear.bias, start, end)
            narrower = LinearOp(part.type, input=linear.input, weight=weight, bias=bias)
            parts.append(rewriter.insert(in_place_of(linear, narrower)).result)
        rewriter.replace(split, [], parts)


def _leads_to_a_permute(value: SSAValue) -> bool:
    while isinstance(op := value.get_user_of_unique_use(), ReshapeOp):
        value = op.result
    return isinstance(op, PermuteOp)


class FusePermute(AtenRewrite):
    """permute(view(activation(product + bias)))  ->  gemm_permute"""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, permute: PermuteOp, rewriter: PatternRewriter) -> None:
        path, size = _Path.to(permute), shape_of(permute.input)
        if not isinstance(product := path.start.owner, _PRODUCTS):
            return
        if not all(value.has_one_use() for value in path.intermediates):
            others = other_users(path.intermediates, permute) or "the same op"
            return self.decline(permute, f"an intermediate is also used by {others}")
        if isinstance(product, AddmmOp) and (product.alpha != 1 or product.beta != 1):
            return self.decline(permute, "the product is scaled by alpha or beta")
        if aten.SplitAxes.of(product.result.type.shape, size, isinstance(product, BmmOp)) is None:
            return self.decline(permute, "the reshape mixes the product's rows with another axis")

        dims, permutes = permute.order, [permute]
        while isinstance(following := permutes[-1].result.get_user_of_unique_use(), PermuteOp):
            dims = tuple(dims[axis] for axis in following.order)
            permutes.append(following)
        input, other, *bias = product.inputs
        if isinstance(product, AddmmOp):
            *bias, input, other = product.inputs
        if path.bias is not None:
            bias = [reshaped(path.bias, [type_of(path.bias).elements], rewriter)]
        fused = GemmPermuteOp(
            permutes[-1].result.type,
            input=input,
            other=other,
            bias=next(iter(bias), None),
            transposed=isinstance(product, LinearOp),
            activation=path.activation,
            size=size,
            dims=dims,
        )
        self.report(product, f"{product.name} stores its result permuted by {dims}")
        between = (value.op for value in path.intermediates if isinstance(value, OpResult))
        rewriter.insert(in_place_of(product, fused, [*between, *permutes]))
        rewriter.replace(permutes.pop(), [], fused.results)
        for skipped in reversed(permutes):
            rewriter.erase(skipped)


class FuseGemmPermute(RewritePass):
    name = "fuse-gemm-permute"
    REWRITES = (CutPackedProduct, FusePermute)
