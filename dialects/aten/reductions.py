"""Reductions and normalisations."""

from collections.abc import Sequence

from xdsl.ir import SSAValue

from ..index import Expr, Shape
from ..tensor import shape_of
from .call import AtenOp, Kind, Parameter
from .checks import require, require_axes, require_shape
from .registry import operator, tensor


def reduced_axes(rank: int, dim: int | Sequence[int] | None) -> tuple[int, ...]:
    """The axes that a reduction's `dim` names. No axes means all of them."""
    dims = [dim] if isinstance(dim, int) else dim or range(rank)
    return tuple(sorted(axis % rank for axis in dims)) if rank else ()


def reduced_shape(shape: Shape, axes: Sequence[int], keepdim: bool) -> Shape:
    kept = [(n, extent) for n, extent in enumerate(shape) if keepdim or n not in axes]
    return tuple(Expr.of(1) if n in axes else extent for n, extent in kept)


class ReductionOp(AtenOp):
    input = tensor()
    dim = Parameter[int | tuple[int, ...] | None](Kind.LITERAL, None)
    keepdim = Parameter[bool](Kind.LITERAL, False)

    def verify_types(self) -> None:
        shape = shape_of(self.input)
        require_axes(self, self.input, [self.dim] if isinstance(self.dim, int) else self.dim or ())
        axes = reduced_axes(len(shape), self.dim)
        require_shape(self, self.result, reduced_shape(shape, axes, self.keepdim))


@operator
class SumOp(ReductionOp):
    name = "aten.sum"


@operator
class AmaxOp(ReductionOp):
    name = "aten.amax"


class AnySoftmaxOp(AtenOp):
    input = tensor()
    dim = Parameter[int](Kind.LITERAL)

    def verify_types(self) -> None:
        require_axes(self, self.input, [self.dim])
        require_shape(self, self.result, shape_of(self.input))


@operator
class SoftmaxOp(AnySoftmaxOp):
    name = "aten._softmax"


@operator
class LogSoftmaxOp(AnySoftmaxOp):
    name = "aten._log_softmax"


@operator
class BatchNormOp(AtenOp):
    """BatchNorm in eval mode, over axis 1. Its second and third results are empty."""

    name = "aten._native_batch_norm_legit_no_training"
    input = tensor()
    weight = Parameter[SSAValue | None](Kind.OPTIONAL_TENSOR)
    bias = Parameter[SSAValue | None](Kind.OPTIONAL_TENSOR)
    running_mean = tensor()
    running_var = tensor()
    momentum = Parameter[float](Kind.LITERAL)
    eps = Parameter[float](Kind.LITERAL)

    def verify_types(self) -> None:
        shape = shape_of(self.input)
        require(len(shape) >= 2, self, "the input needs a channel axis")
        require(len(self.outputs) == 3, self, "expected three results")
        require_shape(self, self.result, shape)
        for per_channel in self.inputs[1:]:
            require_shape(self, per_channel, [shape[1]])


@operator
class BatchStatisticsNormOp(AtenOp):
    """BatchNorm without running statistics: it takes the mean and the variance of its input."""

    name = "aten._native_batch_norm_legit"
    input = tensor()
    weight = Parameter[SSAValue | None](Kind.OPTIONAL_TENSOR)
    bias = Parameter[SSAValue | None](Kind.OPTIONAL_TENSOR)
    training = Parameter[bool](Kind.LITERAL)
    momentum = Parameter[float](Kind.LITERAL)
    eps = Parameter[float](Kind.LITERAL)
