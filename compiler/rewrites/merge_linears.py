"""merge-linears: Linears on one input, such as Q, K and V or gate and up, become one product.

    %q = aten.linear %x, %wq
    %k = aten.linear %x, %wk      ->  %both = aten.linear %x, %wq.merged
                                      %q, %k = aten.split_with_sizes %both, ...

Products that store a permuted layout merge too, along the first axis that their columns split into.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import mode

import numpy as np
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern

from ...dialects.aten import GemmPermuteOp, LinearOp, SplitOp
from ...dialects.index import Expr, Index, Shape
from ...dialects.source import fused
from ...dialects.tensor import TensorType, shape_of, type_of
from ...lowering.rewriting import RewritePass
from ..analysis.views import users
from .base import AtenRewrite, permuted, with_shape


@dataclass(frozen=True)
class _Sibling:
    """A Linear, seen as `linear(x, weight, bias).view(size).permute(dims)`."""

    op: LinearOp | GemmPermuteOp
    size: Shape
    dims: tuple[int, ...]
    axis: int
    """The first axis of `size` that runs over columns."""

    @staticmethod
    def of(op: Operation) -> "_Sibling | None":
        if isinstance(op, LinearOp):
            shape = op.result.type.shape
            return _Sibling(op, shape, tuple(range(len(shape))), len(shape) - 1)
        if not isinstance(op, GemmPermuteOp) or not op.transposed or op.split is None:
            return None
        if op.bias is not None and shape_of(op.bias) != op.product_shape[-1:]:
            return None
        if type_of(op.other).rank != 2 or op.split.columns == len(op.size):
            return None
        # An axis of 1 could be one token or one head. The input's own rank tells which.
        size, axis = tuple(map(Expr.of, op.size)), op.split.columns
        while size[axis] == 1 and axis < min(type_of(op.input).rank, len(size)) - 1:
            axis += 1
        return _Sibling(op, size, op.dims, axis)

    @property
    def weight(self) -> SSAValue:
        return self.op.inputs[1]

    @property
    def form(self) -> Hashable:
        """A key that is equal for siblings whose weights can be concatenated."""
        activation = repr(self.op.arguments.get("activation"))
        beside = self.size[: self.axis], self.size[self.axis + 1 :]
        return self.op.input, self.op.parent, activation, beside


class MergeSiblings(AtenRewrite):
    """linear(x, A), linear(x, B)  ->  split(linear(x, cat(A, B)))"""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: LinearOp | GemmPermuteOp, rewriter: PatternRewriter) -> None:
        if (first := _Sibling.of(op)) is None:
            return
        found: dict[Operation, _Sibling] = {
            s.op: s for s in map(_Sibling.of, users(op.input)) if s and s.form == first.form
        }
        if len(found) < 2:
            return
        if not self._is_constant(op):
            return self.decline(op, "its weight or its bias is not constant")
        assert op.parent is not None
        mergeable = [found[s] for s in op.parent.ops if s in found and self._is_constant(s)]
        mergeable = [s for s in mergeable if self._stays_float(s) == self._stays_float(first)]
        if len(mergeable) > 1:
            self._merge(mergeable, rewriter)

    def _is_constant(self, op: Operation) -> bool:
        return all(parameter in self.constants for parameter in op.operands[1:])

    def _stays_float(self, sibling: _Sibling) -> bool:
        """Whether `keep_float` names it. A merged weight has one precision."""
        return bool(self.compilation.layers.keeper(sibling.op, self.constants.name(sibling.weight)))

    def _merge(self, siblings: list[_Sibling], rewriter: PatternRewriter) -> None:
        first, name = siblings[0], self.layer_name(siblings[0].weight)
        widths = [sibling.size[sibling.axis] for sibling in siblings]
        size = *first.size[: first.axis], sum(widths), *first.size[first.axis + 1 :]
        dims = mode(sibling.dims for sibling in siblings)

        arguments, weights = first.op.arguments, [self.constants.of(s.weight) for s in siblings]
        weight = self.weight(f"{name}.merged_weight", np.concatenate(weights), rewriter)
        if any(sibling.op.bias is not None for sibling in siblings):
            biases = [
                np.zeros(len(w), w.dtype) if s.op.bias is None else self.constants.of(s.op.bias)
                for s, w in zip(siblings, weights, strict=True)
            ]
            arguments["bias"] = self.weight(f"{name}.merged_bias", np.concatenate(biases), rewriter)
        if isinstance(first.op, LinearOp):
            arguments["weight"] = weight
        else:
            arguments |= {"other": weight, "size": size, "dims": dims}

        def laid_out(size: Sequence[Index]) -> TensorType:
            return with_shape(first.op.result, [size[axis] for axis in dims])

        merged = rewriter.insert(type(first.op)(laid_out(size), **arguments)).result
        merged.name_hint, merged.op.location = "merged", fused(*(s.op for s in siblings))
        types = [laid_out(sibling.size) for sibling in siblings]
        split = SplitOp(types, input=merged, split_sizes=widths, dim=dims.index(first.axis))
        parts = [
            permuted(part, [dims.index(axis) for axis in sibling.dims], rewriter)
            for sibling, part in zip(siblings, rewriter.insert(split).results, strict=True)
        ]
        for sibling, part in zip(siblings, parts, strict=True):
            self.report(sibling.op, f"merged with {len(siblings) - 1} more on the same input")
            rewriter.replace(sibling.op, [], [part])


class MergeLinears(RewritePass):
    name = "merge-linears"
    REWRITES = (MergeSiblings,)
