"""`embedding_bag`, as a segmented reduction: a bag's rows are combined as they are looked up."""

import math
from collections.abc import Callable

from ....dialects.index import Expr, minimum, product
from ....dialects.kernel import Combiner
from ....dialects.tensor import DType
from ..builder import KernelBuilder, Tensor
from ..scalar import Scalar
from .gathers import check_indices
from .table import lowers

SUM, MEAN, MAX = range(3)


@lowers("embedding_bag")
def embedding_bag(
    b: KernelBuilder,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    mode: int,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int,
) -> Tensor:
    (bags, _), (rows, _), (count,) = b.result.shape, weight.shape, indices.shape

    def bounds(bag: Expr) -> tuple[Scalar, Scalar]:
        start, end = (
            offsets[n].to(DType.i64) for n in (bag, minimum(bag + 1, offsets.shape[0] - 1))
        )
        if not include_last_offset:
            end = b.integer(bags - 1 - bag).select(end, b.integer(count))
        return start, end

    def is_in_order(bag: Expr) -> Scalar:
        start, end = bounds(bag)
        return offsets[0].equals(0) & (start <= end) & (end <= b.integer(count))

    b.ensure(
        (bags,), is_in_order, "needs offsets that rise from 0 to at most the number of indices"
    )
    check_indices(b, indices, 0, rows)
    if product([count, rows]) == 0:
        return b.fill(b.result.shape, 0, b.result.dtype)

    def over(
        combiner: Combiner,
        span: tuple[Scalar, Scalar],
        formula: Callable[[Expr], Scalar],
        pad: float,
    ) -> Scalar:
        """Reduces a formula over a span of the indices. The padding index counts as `pad`."""

        def element(k: Expr) -> Scalar:
            value = formula(n := b.position(span[0] + b.integer(k), count))
            return value if padding_idx < 0 else indices[n].equals(padding_idx).select(pad, value)

        return b.reduce(combiner, (count,), element, first=span[1] - span[0])

    def size_of(bag: Expr) -> Scalar:
        start, end = span = bounds(bag)
        return end - start if padding_idx < 0 else over("sum", span, lambda _: b.integer(1), 0)

    def first_of(bag: Expr) -> Scalar:
        start, end = span = bounds(bag)
        return start if padding_idx < 0 else over("min", span, b.integer, 2**62).minimum(end)

    def entry(n: Expr, j: Expr) -> Scalar:
        value = weight[b.position(indices[n], rows), j].to(weight.dtype.computed)
        return value if per_sample_weights is None else value * per_sample_weights[n]

    def total(bag: Expr, j: Expr) -> Scalar:
        return over("sum", bounds(bag), lambda n: entry(n, j), 0)

    if mode == SUM:
        return b.define(total)
    sizes = b.map([bags], size_of)
    if mode == MEAN:
        return b.define(lambda bag, j: total(bag, j) / sizes[bag].maximum(1))
    firsts = b.map([bags], first_of)

    def greatest(bag: Expr, j: Expr) -> Scalar:  # as in PyTorch, a NaN counts only if it is first
        def number(n: Expr) -> Scalar:
            return (value := entry(n, j)).is_nan.select(-math.inf, value)

        head = over(
            "sum", (firsts[bag], firsts[bag] + sizes[bag].minimum(1)), lambda n: entry(n, j), 0
        )
        return head.maximum(over("max", bounds(bag), number, -math.inf))

    return b.define(greatest)
