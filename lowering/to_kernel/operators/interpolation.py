"""Resizing, one axis at a time. The coordinates are rounded as PyTorch rounds them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from xdsl.dialects import math as ops

from ....dialects.aten.call import AtenOp
from ....dialects.index import Expr, Index, at_most, ceil_div, maximum, minimum
from ....dialects.tensor import DType
from ..builder import Formula, KernelBuilder, Tensor
from ..scalar import Scalar
from .pooling import require_outputs
from .table import lowers
from .views import replaced

# PyTorch copies whole pixels into a picture whose height and width add up to no more than this.
SMALL_PICTURE = 128


def cubic_weights(fraction: Scalar) -> list[Scalar]:
    """The cubic weights of the four elements around a point that is `fraction` past the second."""
    distances = fraction + 1, fraction, 1 - fraction, (1 - fraction) + 1
    pieces = _cubic_far, _cubic_near, _cubic_near, _cubic_far
    return [piece(x, -0.75) for piece, x in zip(pieces, distances, strict=True)]


def _cubic_near(x: Scalar, slope: float) -> Scalar:
    return (x.apply(ops.FmaOp, slope + 2, -(slope + 3)) * x).apply(ops.FmaOp, x, 1)


def _cubic_far(x: Scalar, slope: float) -> Scalar:
    inner = x.apply(ops.FmaOp, slope, -5 * slope).apply(ops.FmaOp, x, 8 * slope)
    return inner.apply(ops.FmaOp, x, -4 * slope)


def _triangle(x: Scalar) -> Scalar:
    return (1 - x).maximum(0)


def _cubic(x: Scalar) -> Scalar:
    return (x < 1).select(_cubic_near(x, -0.5), (x < 2).select(_cubic_far(x, -0.5), 0))


def _lanczos(x: Scalar) -> Scalar:
    angle = x * math.pi
    value = angle.apply(ops.SinOp) * (angle / 3).apply(ops.SinOp) * 3 / (angle * angle)
    return (x < 1e-9).select(1, (x < 3).select(value, 0))


@dataclass(frozen=True)
class _Resizing:
    """The resizing of one axis. Each public method returns the resized tensor."""

    input: Tensor
    axis: int
    factor: float | None
    align_corners: bool = False

    @property
    def b(self) -> KernelBuilder:
        return self.input.builder

    @property
    def old(self) -> Expr:
        return self.input.shape[self.axis]

    @property
    def new(self) -> Expr:
        return self.b.result.shape[self.axis]

    def nearest(self, exact: bool, is_by_pixel: Formula) -> Tensor:
        """Resize by nearest neighbour.

        PyTorch has one kernel that copies whole pixels and one that runs along the axes. They round
        differently, and the first ignores the factor if the axis stays or just doubles.
        """

        def by_pixel(at: Expr) -> Scalar:
            position = self._number(at, DType.f32)
            if exact:
                return (position + 0.5) * self._scale(DType.f32)
            scale = self.b.integer(self.new - self.old * 2).select(self._scale(DType.f32), 0.5)
            return self.b.integer(self.new - self.old).select(position * scale, position)

        def by_axis(at: Expr) -> Scalar:
            scale = self._scale((position := self._number(at)).dtype)
            if exact:
                return (scale.apply(ops.FmaOp, position + 0.5, -0.5) + 0.5).to(DType.f32)
            return (position * scale).to(DType.f32)

        ratio = self.new // self.old
        if self.factor in (None, ratio.constant) and ratio * self.old == self.new:
            if (ratio.constant or 3).bit_count() == 1:  # a power of two, so nothing is rounded
                return self._map(
                    lambda *i: self.input[replaced(i, self.axis, i[self.axis] // ratio)]
                )
        sources = self._table(lambda at: is_by_pixel().select(by_pixel(at), by_axis(at)), DType.i64)
        return self._map(lambda *i: self._read(i, sources[i[self.axis]]))

    def linear(self) -> Tensor:
        if self.old == self.new:
            return self.input

        def source(at: Expr) -> Scalar:
            return self.b.integer(self.new - self.old).select(
                self._source(at).maximum(0), self._number(at)
            )

        return self._weighted(source, 0, lambda fraction: [1 - fraction, fraction])

    def cubic(self) -> Tensor:
        return self._weighted(self._source, -1, cubic_weights)

    def filtered(self, radius: int, filter: Callable[[Scalar], Scalar]) -> Tensor:
        """Resize with antialiasing: to shrink, the filter widens so that every element counts."""
        if self.old == self.new:
            return self.input
        b, dtype = self.b, self.input.dtype.computed
        widest = ceil_div(self.old, maximum(self.new - 1, 1))
        if self.factor and not self.align_corners:
            widest = Expr.of(math.ceil(1 / self.factor))
        taps = minimum(widest * 2 * radius + 1, self.old)

        def centre(at: Expr) -> Scalar:
            return self._scale(dtype) * (self._number(at) + 0.5)

        def first(at: Expr) -> Scalar:
            return (centre(at) - self._scale(dtype).maximum(1) * radius + 0.5).maximum(0)

        # At the end, the taps move back to stay inside, so that they are always one run.
        starts = self._table(
            lambda at: first(at).to(DType.i64).minimum(b.integer(self.old - taps)), DType.i64
        )

        def weight(at: Expr, tap: Expr) -> Scalar:
            position = starts[at] + b.integer(tap)
            distance = (position.to(dtype) - centre(at) + 0.5) / self._scale(dtype).maximum(1)
            return (position < first(at).to(DType.i64)).select(0, filter(abs(distance)))

        weights = b.map([self.new, taps], weight, dtype)
        totals = self._table(lambda at: b.sum([taps], lambda tap: weights[at, tap], dtype), dtype)
        shares = b.map(weights.shape, lambda at, tap: weights[at, tap] / totals[at], dtype)

        def element(*i: Expr) -> Scalar:
            start = b.position(starts[i[self.axis]], self.old - taps + 1)

            def term(tap: Expr) -> Scalar:
                share = shares[i[self.axis], tap]
                return share.select(share * self.input[replaced(i, self.axis, start + tap)], 0)

            return b.sum([taps], term, dtype)

        return self._map(element)

    def _weighted(
        self, source: Formula, first: int, weights: Callable[[Scalar], list[Scalar]]
    ) -> Tensor:
        def below(at: Expr) -> Scalar:
            return source(at).apply(ops.FloorOp).minimum(self._number(self.old - 1))

        starts = self._table(below, DType.i64)
        fractions = self._table(
            lambda at: (source(at) - below(at)).clamped(0, 1), self.input.dtype.computed
        )

        def element(*i: Expr) -> Scalar:
            shares = enumerate(weights(fractions[i[self.axis]]), first)
            return reduce(
                Scalar.__add__,
                (share * self._read(i, starts[i[self.axis]] + n) for n, share in shares),
            )

        return self._map(element)

    def _number(self, value: Index, dtype: DType | None = None) -> Scalar:
        usual = DType.f64 if self.input.dtype is DType.f64 else DType.f32
        return self.b.scalar(value, dtype or usual)

    def _scale(self, dtype: DType) -> Scalar:
        """The step in source coordinates for each output element."""
        if self.align_corners:
            steps = self._number(self.new - 1, dtype)
            return steps.select(self._number(self.old - 1, dtype) / steps, 0)
        if self.factor:
            return self.b.scalar(1 / self.factor, dtype)
        return self._number(self.old, dtype) / self._number(self.new, dtype)

    def _source(self, at: Expr) -> Scalar:
        scale = self._scale(self.input.dtype.computed)
        if self.align_corners:
            return scale * self._number(at)
        return scale.apply(ops.FmaOp, self._number(at) + 0.5, -0.5)

    def _table(self, formula: Formula, dtype: DType) -> Tensor:
        return self.b.map([self.new], formula, dtype)

    def _read(self, i: Sequence[Expr], position: Scalar) -> Scalar:
        return self.input[replaced(i, self.axis, self.b.position(position.maximum(0), self.old))]

    def _map(self, formula: Formula) -> Tensor:
        return self.b.map(replaced(self.input.shape, self.axis, self.new), formula)


def _resized(
    input: Tensor,
    factors: Sequence[float | None] | None,
    align_corners: bool,
    method: Callable[[_Resizing], Tensor],
) -> Tensor:
    require_outputs(input.builder, [*input.shape[2:], *input.builder.result.shape[2:]])
    # The last axis cannot be read in plain vectors, so it is resized while the tensor is smallest.
    *outer, last = range(2, input.rank)
    shrinking = [n for n in outer if at_most(input.builder.result.shape[n] + 1, input.shape[n])]
    for axis in [*shrinking, last, *(n for n in reversed(outer) if n not in shrinking)]:
        input = method(
            _Resizing(input, axis, factors[axis - 2] if factors else None, align_corners)
        )
    return input


def _nearest(name: str, exact: bool) -> None:
    @lowers(*(f"{name}{rank}d" for rank in (1, 2, 3)))
    def build(
        b: KernelBuilder,
        input: Tensor,
        output_size: Sequence[Index] | None,
        scale_factors: Sequence[float | None] | None,
        channels_last: bool = False,
    ) -> Tensor:
        """Lowers nearest upsampling. `channels_last` is the input's memory format in PyTorch."""

        def is_by_pixel() -> Scalar:
            has_long_pixels = b.integer(input.shape[1] if channels_last else 0) > 3
            if input.rank != 4:
                return has_long_pixels
            is_small = b.integer(b.result.shape[2] + b.result.shape[3]) <= SMALL_PICTURE
            return has_long_pixels | is_small

        return _resized(input, scale_factors, False, lambda axis: axis.nearest(exact, is_by_pixel))


def _in_fixed_point(op: AtenOp) -> str | None:
    return None if op.result.type.dtype.is_float else "integers"


def _smooth(method: Callable[[_Resizing], Tensor], *names: str) -> None:
    @lowers(*names, refusal=_in_fixed_point)
    def build(
        b: KernelBuilder,
        input: Tensor,
        output_size: Sequence[Index] | None,
        align_corners: bool,
        scale_factors: Sequence[float | None] | None,
    ) -> Tensor:
        return _resized(input, scale_factors, align_corners, method)


_nearest("upsample_nearest", exact=False)
_nearest("_upsample_nearest_exact", exact=True)
_smooth(_Resizing.linear, "upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")
_smooth(_Resizing.cubic, "upsample_bicubic2d")
_smooth(lambda axis: axis.filtered(1, _triangle), "_upsample_bilinear2d_aa")
_smooth(lambda axis: axis.filtered(2, _cubic), "_upsample_bicubic2d_aa")
_smooth(lambda axis: axis.filtered(3, _lanczos), "_upsample_lanczos2d_aa")
