"""Layer, batch and group norms."""

from collections.abc import Sequence

from xdsl.dialects import math as ops

from ....dialects.index import Expr, Index
from ..builder import KernelBuilder, Tensor
from ..scalar import Scalar
from .reductions import Rows
from .table import lowers
from .views import reshape, reshaped


def _inverse_deviation(variance: Tensor, eps: float) -> Tensor:
    return variance.builder.map(
        variance.shape, lambda *i: 1 / (variance[i] + eps).apply(ops.SqrtOp)
    )


def _affine(x: Scalar, weight: Tensor | None, bias: Tensor | None, *index: Expr) -> Scalar:
    scaled = x if weight is None else x * weight.broadcast(*index)
    return scaled if bias is None else scaled + bias.broadcast(*index)


@lowers("native_layer_norm")
def layer_norm(
    b: KernelBuilder,
    input: Tensor,
    normalized_shape: Sequence[Index],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> list[Tensor]:
    mean, variance = Rows.of(input, range(-len(normalized_shape), 0)).moments(input)
    scale = _inverse_deviation(variance, eps)

    def element(*i: Expr) -> Scalar:
        return _affine((input[i] - mean.broadcast(*i)) * scale.broadcast(*i), weight, bias, *i)

    return [b.define(element), mean, scale]


@lowers("_native_batch_norm_legit_no_training")
def batch_norm(
    b: KernelBuilder,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
) -> list[Tensor]:
    scale = _inverse_deviation(running_var, eps)

    def element(*i: Expr) -> Scalar:
        return _affine((input[i] - running_mean[i[1]]) * scale[i[1]], weight, bias, i[1])

    nothing = b.map([0], element, b.result.dtype)
    return [b.define(element), nothing, nothing]


@lowers("_native_batch_norm_legit")
def batch_norm_by_batch_statistics(
    b: KernelBuilder,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Tensor]:
    mean, variance = Rows.of(input, [0, *range(2, input.rank)]).moments(input)
    scale = _inverse_deviation(variance, eps)

    def element(*i: Expr) -> Scalar:
        return _affine((input[i] - mean.broadcast(*i)) * scale.broadcast(*i), weight, bias, i[1])

    def per_channel(statistic: Tensor) -> Tensor:
        return b.map([input.shape[1]], lambda c: statistic[[0, c] + [0] * (input.rank - 2)])

    return [b.define(element), per_channel(mean), per_channel(scale)]


@lowers("native_group_norm")
def group_norm(
    b: KernelBuilder,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    N: Index,
    C: Index,
    HxW: Index,
    group: int,
    eps: float,
) -> list[Tensor]:
    members = Expr.of(C) // group
    x = reshaped(input, [N, group, members, HxW])
    mean, variance = Rows.of(x, [2, 3]).moments(x)
    scale = _inverse_deviation(variance, eps)

    def element(*i: Expr) -> Scalar:
        normal = (x[i] - mean.broadcast(*i)) * scale.broadcast(*i)
        return _affine(normal, weight, bias, i[1] * members + i[2])

    return [reshape(b, b.map(x.shape, element)), *(reshaped(t, [N, group]) for t in (mean, scale))]
