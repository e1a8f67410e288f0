"""The base class of the `aten` rewrites, and helpers that build new ops."""

from collections.abc import Iterable, Sequence

import numpy as np
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter

from ...dialects import aten
from ...dialects.aten.call import AtenOp
from ...dialects.graph import WeightOp
from ...dialects.index import Expr, Index
from ...dialects.source import fused
from ...dialects.tensor import TensorType, shape_of, type_of
from ...lowering.compilation import Compilation
from ...lowering.rewriting import Rewrite
from ..analysis.constants import Constants
from ..analysis.views import earlier_form, reshaped_from


class AtenRewrite(Rewrite):
    def __init__(self, compilation: Compilation, stage: str) -> None:
        super().__init__(compilation, stage)
        self.constants = Constants(compilation.weights)

    def weight(self, name: str, array: np.ndarray, rewriter: PatternRewriter) -> SSAValue:
        return rewriter.insert(self.weights.add(name, array)).result

    def stored(self, value: SSAValue, suffix: str, rewriter: PatternRewriter) -> SSAValue:
        """`value` as a weight of its own if it is constant, so that it is packed ahead of time."""
        if isinstance(value.owner, WeightOp) or value not in self.constants:
            return value
        name = f"{self.constants.name(value)}.{suffix}"
        return self.weight(name, self.constants.of(value), rewriter)

    def layer_name(self, weight: SSAValue) -> str:
        return self.constants.name(weight).removesuffix(".T").removesuffix(".weight")


def in_place_of(old: AtenOp, new: AtenOp, absorbed: Iterable[Operation] = ()) -> AtenOp:
    """Give `new` the name of `old`, and a location fused from `old` first and then `absorbed`."""
    new.location, new.result.name_hint = fused(old, *absorbed), old.result.name_hint
    return new


def with_shape(value: SSAValue, shape: Sequence[Index]) -> TensorType:
    return TensorType.of(type_of(value).dtype, shape)


def reshaped(value: SSAValue, shape: Sequence[Index], rewriter: PatternRewriter) -> SSAValue:
    """`value` in another shape. An earlier form of it that has this shape is used again."""
    size = tuple(map(Expr.of, shape))
    if earlier := earlier_form(value, size):
        return earlier
    view = aten.ViewOp(with_shape(value, size), input=reshaped_from(value)[-1], size=size)
    return rewriter.insert(view).result


def permuted(value: SSAValue, dims: Sequence[int], rewriter: PatternRewriter) -> SSAValue:
    if list(dims) == sorted(dims):
        return value
    type = with_shape(value, [shape_of(value)[axis] for axis in dims])
    return rewriter.insert(aten.PermuteOp(type, input=value, dims=dims)).result
