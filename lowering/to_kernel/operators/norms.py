"""Layer, batch and group norms."""

from collections.abc import Callable, Sequence
from functools import partial

from xdsl.dialects import math as ops

from ....dialects.index import Expr, Index, Shape, at_most, maximum, product, unflatten
from ..builder import KernelBuilder, Tensor
from ..scalar import Scalar
from .reductions import Rows
from .table import lowers

# Short enough for threads to share an image, and long enough to hide the end of each sum.
LENGTHS_OF_PARTS = range(256, 63, -1)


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
    """Sums parts of each channel first, and then the groups, which suits either layout."""
    members, pixels, dtype = Expr.of(C) // group, Expr.of(HxW), input.dtype.computed
    length, count = _length_of_parts(input.shape[2:]), members * pixels
    parts = pixels // length

    def group_sums(term: Callable[[Scalar, Expr, Expr], Scalar]) -> Tensor:
        def of_part(n: Expr, c: Expr, part: Expr) -> Scalar:
            def element(k: Expr) -> Scalar:
                return term(input[n, c, *unflatten(part * length + k, input.shape[2:])], n, c)

            return b.sum([length], element, dtype)

        sums = b.map([N, C, parts], of_part, dtype)
        return b.map(
            [N, group],
            lambda n, g: b.sum([members, parts], lambda k, p: sums[n, g * members + k, p], dtype),
        )

    def average(sums: Tensor, n: Expr, g: Expr) -> Scalar:
        return sums[n, g] / b.scalar(count, dtype)

    # Each channel gets its own copy of its group's statistics, so that they load as vectors.
    totals = group_sums(lambda x, n, c: x)
    mean = b.map([N, C], lambda n, c: average(totals, n, c // members))
    squares = group_sums(lambda x, n, c: (deviation := x.to(dtype) - mean[n, c]) * deviation)

    def inverse_deviation(n: Expr, g: Expr) -> Scalar:
        return 1 / (average(squares, n, g) + eps).apply(ops.SqrtOp)

    scale = b.map([N, C], lambda n, c: inverse_deviation(n, c // members))

    def element(n: Expr, c: Expr, *pixel: Expr) -> Scalar:
        return _affine((input[n, c, *pixel] - mean[n, c]) * scale[n, c], weight, bias, c)

    statistics = partial(average, totals), inverse_deviation
    return [b.define(element), *(b.map([N, group], formula) for formula in statistics)]


def _length_of_parts(image: Shape) -> Expr:
    """The number of pixels in each of the equal parts that an image is summed in."""
    pixels = product(image)
    if pixels.constant is None:
        return product(image[1:]) if image[1:] and at_most(1, pixels) else maximum(pixels, 1)
    lengths = (n for n in LENGTHS_OF_PARTS if pixels.constant % n == 0)
    return Expr.of(next(lengths, pixels.constant))
