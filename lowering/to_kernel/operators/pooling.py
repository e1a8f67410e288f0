"""Maxima and averages over windows of the last axes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from ....dialects.index import (
    Expr,
    Index,
    Shape,
    at_most,
    ceil_div,
    flatten,
    maximum,
    minimum,
    product,
)
from ....dialects.tensor import DType
from ..builder import KernelBuilder, Tensor
from ..scalar import Scalar
from .table import lowers


def per_axis(numbers: Sequence[int] | int, axes: int) -> list[int]:
    """`numbers` with one for each of `axes` axes. A single number is repeated."""
    numbers = [numbers] if isinstance(numbers, int) else numbers
    return list(numbers) * (axes // len(numbers))


def require_outputs(b: KernelBuilder, extents: Sequence[Expr]) -> None:
    for extent in extents:
        b.require(extent - 1, f"an input large enough to give an output of length {extent}")


@dataclass(frozen=True)
class _Axis:
    """The windows along one axis. Taps before the input's start, or from `end` on, do not count."""

    taps: Expr
    start: Callable[[Expr], Expr]
    end: Callable[[Expr], Expr]
    dilation: int = 1

    @staticmethod
    def sliding(length: Expr, taps: int, stride: int, padding: int, dilation: int) -> "_Axis":
        return _Axis(Expr.of(taps), lambda at: at * stride - padding, lambda _: length, dilation)

    @staticmethod
    def single(length: Expr) -> "_Axis":
        return _Axis.sliding(length, 1, 1, 0, 1)

    @staticmethod
    def adaptive(length: Expr, count: Expr) -> "_Axis":
        taps = ceil_div(length, count) + (length % count != 0)
        return _Axis(
            taps, lambda at: at * length // count, lambda at: ceil_div((at + 1) * length, count)
        )


@dataclass(frozen=True)
class _Windows:
    input: Tensor
    axes: Sequence[_Axis]

    @property
    def taps(self) -> Shape:
        return tuple(axis.taps for axis in self.axes)

    def read(self, i: Shape, taps: Shape) -> tuple[Scalar, Scalar, Scalar]:
        """A tap's nearest element, its position in its plane, and whether the tap is in bounds."""
        b, rank = self.input.builder, len(self.axes)
        nearest, counts = [], [b.scalar(True, DType.bool)]
        for axis, at, tap in zip(self.axes, i[-rank:], taps, strict=True):
            position = axis.start(at) + tap * axis.dilation
            nearest.append(minimum(maximum(position, 0), axis.end(at) - 1))
            if position != nearest[-1]:
                counts.append(b.integer(position - nearest[-1]).equals(0))
        in_plane = b.integer(flatten(nearest, self.input.shape[-rank:]))
        return (
            self.input[*i[:-rank], *nearest],
            in_plane,
            reduce(Scalar.__and__, counts[1:] or counts),
        )

    def sum(self, *i: Expr) -> Scalar:
        def term(*taps: Expr) -> Scalar:
            value, _, counts = self.read(i, taps)
            return counts.select(value, 0)

        return self.input.builder.sum(self.taps, term, self.input.dtype)

    def summed_down(self) -> "_Windows":
        """The windows along the last axis, over sums along the others, which read plain vectors."""
        b, (*outer, last), length = self.input.builder, self.axes, self.input.shape[-1]
        down = _Windows(self.input, [*outer, _Axis.single(length)])
        sums = b.map([*b.result.shape[:-1], length], down.sum)
        return _Windows(sums, [*map(_Axis.single, sums.shape[-len(self.axes) : -1]), last])

    def average(self, divisor: Callable[[Shape], Index]) -> Tensor:
        b, dtype = self.input.builder, self.input.dtype

        def element(*i: Expr) -> Scalar:
            total, count = self.sum(*i), b.integer(divisor(i[-len(self.axes) :]))
            return total / count if dtype.is_float else total.to(DType.i64).quotient(count)

        return b.define(element)

    def maximum(self) -> list[Tensor]:
        """The maxima and their positions: of equal values the first, and of NaNs the last."""
        b, dtype = self.input.builder, self.input.dtype
        signed = DType.i32 if dtype.is_unsigned else dtype
        lowest, _ = dtype.limits

        def candidate(i: Shape, *taps: Expr) -> Scalar:
            value, _, counts = self.read(i, taps)
            # Without gaps, the element nearest to a tap is in the window anyway.
            has_gaps = any(axis.dilation != 1 for axis in self.axes)
            return (counts.select(value, lowest) if has_gaps else value).to(signed)

        best = b.define(lambda *i: b.reduce("max", self.taps, partial(candidate, i)))

        def rank_of(i: Shape, *taps: Expr) -> Scalar:
            value, position, counts = self.read(i, taps)
            is_best = counts & (value.is_nan | value.equals(best[i]))
            return is_best.select(value.is_nan.select(~position, position), 1 << 62)

        def position(*i: Expr) -> Scalar:
            first = b.reduce("min", self.taps, partial(rank_of, i))
            return (first < 0).select(~first, first)

        return [best, b.map(best.shape, position, DType.i64)]


def _sliding(input: Tensor, rank: int, *options: Sequence[int] | int) -> _Windows:
    """The sliding windows for `options`: the kernel size, stride, padding and dilation."""
    require_outputs(input.builder, input.builder.result.shape[-rank:])
    columns = zip(input.shape[-rank:], *(per_axis(x, rank) for x in options), strict=True)
    return _Windows(input, [_Axis.sliding(*column) for column in columns])


def _adaptive(input: Tensor, rank: int) -> _Windows:
    require_outputs(input.builder, input.shape[-rank:])
    counts = input.builder.result.shape[-rank:]
    return _Windows(input, list(map(_Axis.adaptive, input.shape[-rank:], counts)))


def _pools(rank: int) -> None:
    @lowers(f"max_pool{rank}d_with_indices")
    def max_pool(
        b: KernelBuilder,
        input: Tensor,
        kernel_size: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,) * rank,
        dilation: Sequence[int] = (1,) * rank,
        ceil_mode: bool = False,
    ) -> list[Tensor]:
        return _sliding(
            input, rank, kernel_size, stride or kernel_size, padding, dilation
        ).maximum()

    @lowers(f"avg_pool{rank}d")
    def avg_pool(
        b: KernelBuilder,
        input: Tensor,
        kernel_size: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,) * rank,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        windows = _sliding(input, rank, kernel_size, stride or kernel_size, padding, 1)

        def covered(axis: _Axis, at: Expr, pad: int) -> Expr:
            start, counted = axis.start(at), pad * count_include_pad
            return minimum(start + axis.taps, axis.end(at) + counted) - maximum(start, -counted)

        return windows.average(
            lambda i: (
                divisor_override or product(map(covered, windows.axes, i, per_axis(padding, rank)))
            )
        )

    @lowers(f"adaptive_max_pool{rank}d")
    def adaptive_max_pool(
        b: KernelBuilder, input: Tensor, output_size: Sequence[Index]
    ) -> list[Tensor]:
        return _adaptive(input, rank).maximum()

    @lowers(f"_adaptive_avg_pool{rank}d")
    def adaptive_avg_pool(b: KernelBuilder, input: Tensor, output_size: Sequence[Index]) -> Tensor:
        windows = _adaptive(input, rank)
        is_short = any(at_most(axis.taps, 1) for axis in windows.axes)
        return (windows if is_short else windows.summed_down()).average(
            lambda i: product(
                axis.end(at) - axis.start(at) for axis, at in zip(windows.axes, i, strict=True)
            )
        )


_pools(2)
_pools(3)
