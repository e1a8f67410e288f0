"""Matrix products and attention."""

import math
from collections.abc import Sequence
from typing import Any

from xdsl.dialects import math as ops

from ....dialects.aten import GemmPermuteOp
from ....dialects.aten.call import Number
from ....dialects.index import Expr, Index, Shape, equal, flatten, unflatten, unpermute
from ....dialects.tensor import DType
from ...kernel.axes import fits_a_head
from ..builder import Factors, Formula, KernelBuilder, Tensor
from ..scalar import Scalar
from .placements import padded
from .reductions import Rows, softmax
from .table import LOWERINGS, lowers


def dot(b: KernelBuilder, depth: Expr, factors: Factors) -> Scalar:
    if b.result.dtype.is_float and depth != 0:
        return b.contract((depth,), factors)
    return b.sum((depth,), lambda k: Scalar.__mul__(*factors(k)), b.result.dtype)


def _matmul(b: KernelBuilder, lhs: Tensor, rhs: Tensor, *i: Expr) -> Scalar:
    *batch, row, column = i
    return dot(b, lhs.shape[-1], lambda k: (lhs[*batch, row, k], rhs[*batch, k, column]))


@lowers("mm", "bmm")
def matmul(b: KernelBuilder, input: Tensor, mat2: Tensor) -> Tensor:
    return b.define(lambda *i: _matmul(b, input, mat2, *i))


@lowers("addmm")
def addmm(
    b: KernelBuilder, input: Tensor, mat1: Tensor, mat2: Tensor, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    def scaled(x: Scalar, factor: Number) -> Scalar:
        return x if factor == 1 else x * b.scalar(factor, x.dtype.computed)

    def element(*i: Expr) -> Scalar:
        # As in BLAS, a factor of 0 drops its term, NaNs and all. Halves do not go to BLAS.
        zero, is_dropped = b.scalar(0, b.result.dtype), alpha == 0 and not b.result.dtype.is_half
        product = zero if is_dropped else scaled(_matmul(b, mat1, mat2, *i), alpha)
        return product if beta == 0 else product + scaled(input.broadcast(*i), beta)

    return b.define(element)


@lowers("linear")
def linear(b: KernelBuilder, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    def element(*i: Expr) -> Scalar:
        *row, feature = i
        product = dot(b, weight.shape[1], lambda k: (input[*row, k], weight[feature, k]))
        return product if bias is None else product + bias[feature]

    return b.define(element)


@lowers("grouped_mm")
def grouped_mm(b: KernelBuilder, input: Tensor, mat2: Tensor, offs: Tensor) -> Tensor:
    """A grouped matmul for a mixture of experts: rows `offs[n - 1]:offs[n]` times `mat2[n]`."""
    rows, columns = b.result.shape
    b.check(offs, 0, rows + 1, "an offset")
    bounds = padded(offs, [offs.shape[0] + 1], [1], 0)

    def multiply(group: Expr, products: Tensor) -> list[Tensor]:
        first = b.size_from_data(b.map([], lambda: bounds[group], DType.i64), "first")
        count = b.size_from_data(
            b.map([], lambda: bounds[group + 1] - bounds[group], DType.i64), "rows"
        )
        part = b.map(
            [count, columns],
            lambda i, j: dot(b, input.shape[1], lambda k: (input[first + i, k], mat2[group, k, j])),
        )
        return [
            b.scatter("distinct", products, part.shape, lambda i, j: ([first + i, j], part[i, j]))
        ]

    b.require(equal(offs.shape[0], mat2.shape[0]), "one offset for each matrix")
    return b.repeat(mat2.shape[0], [b.fill([rows, columns], 0, b.result.dtype)], multiply)[0]


@lowers("gemm_permute")
def gemm_permute(
    b: KernelBuilder,
    input: Tensor,
    other: Tensor,
    bias: Tensor | None,
    transposed: bool,
    activation: Sequence[Any],
    size: Sequence[Index],
    dims: Sequence[int],
) -> Tensor:
    assert isinstance(b.origin, GemmPermuteOp)
    shape, split, batched = b.origin.product_shape, b.origin.split, other.rank - 2
    assert split is not None

    def element(*i: Expr) -> Scalar:
        unpermuted = unpermute(i, dims)

        def merged(first: int, last: int | None, extents: Shape) -> Shape:
            return unflatten(flatten(unpermuted[first:last], size[first:last]), extents)

        batch = merged(0, split.rows, shape[:batched])
        row = merged(split.rows, split.columns, shape[batched:-1])
        (column,) = merged(split.columns, None, shape[-1:])

        def factors(k: Expr) -> tuple[Scalar, Scalar]:
            in_matrix = (column, k) if transposed else (k, column)
            return input[*batch, *row, k], other[*batch, *in_matrix]

        value = dot(b, input.shape[-1], factors)
        if bias is not None:
            value += bias.broadcast(*batch, *row, column)
        if activation:
            name, *arguments = activation
            return LOWERINGS[f"aten.{name}"].apply(b, value.to(b.result.dtype), arguments)
        return value

    return b.define(element)


@lowers("scaled_dot_product_attention")
def attention(
    b: KernelBuilder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    depth, keys = query.shape[-1], key.shape[-2]

    def read(shared: Tensor, *i: Expr) -> Scalar:
        if not enable_gqa:
            return shared.broadcast(*i)
        heads_per_group = query.shape[-3] // shared.shape[-3]
        return shared.broadcast(*i[:-3], i[-3] // heads_per_group, *i[-2:])

    def score(*i: Expr) -> Scalar:
        *batch, row, column = i

        def factors(k: Expr) -> tuple[Scalar, Scalar]:
            return query.broadcast(*batch, row, k), read(key, *batch, column, k)

        score = dot(b, depth, factors)
        if scale is None:
            score *= 1 / b.scalar(depth, DType.f64).maximum(1).apply(ops.SqrtOp)
        else:
            score *= scale
        if attn_mask is not None:
            mask = attn_mask.broadcast(*i)
            score += mask.select(score.like(0), -math.inf) if mask.dtype is DType.bool else mask
        if is_causal:
            is_future = b.integer(column) > b.integer(row)
            score = is_future.select(score.like(-math.inf), score)
        return score

    def with_value(factor: Formula, i: Shape) -> Factors:
        *batch, row, feature = i
        return lambda n: (factor(*batch, row, n), read(value, *batch, n, feature))

    if fits_a_head(depth) and fits_a_head(value.shape[-1]):
        return b.define(lambda *i: b.attention(keys, with_value(score, i)))
    weights = _softmax_or_zeros(b, b.map([*b.result.shape[:-1], keys], score))
    return b.define(lambda *i: dot(b, keys, with_value(weights.broadcast, i)))


def _softmax_or_zeros(b: KernelBuilder, scores: Tensor) -> Tensor:
    """Softmax that gives zeros where every key is masked, as attention does, and not NaN."""
    top = Rows.of(scores, -1).extreme("max", scores.broadcast, scores.dtype)
    shares = softmax(b, scores, -1)

    def element(*i: Expr) -> Scalar:
        return top.broadcast(*i).compare("ne", -math.inf).select(shares[i], 0)

    return b.map(scores.shape, element)
