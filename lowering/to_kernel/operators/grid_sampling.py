"""Reading an image or a volume at coordinates from -1 to 1 that another tensor holds."""

import itertools
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce

from xdsl.dialects import math as ops

from ....dialects.index import Expr
from ..builder import KernelBuilder, Tensor
from ..scalar import Scalar
from .interpolation import cubic_weights
from .pooling import require_outputs
from .table import lowers


class _Interpolation(IntEnum):
    LINEAR, NEAREST, CUBIC = range(3)


class _Padding(IntEnum):
    ZEROS, BORDER, REFLECTION = range(3)


@dataclass(frozen=True)
class _Tap:
    position: Expr
    weight: Scalar
    is_inside: Scalar


@dataclass(frozen=True)
class _Sampler:
    """Computes the taps of `grid_sample` along one axis."""

    b: KernelBuilder
    extent: Expr
    padding: int
    align_corners: bool

    def taps(self, coordinate: Scalar, interpolation: int) -> list[_Tap]:
        span = self._span()
        point = (coordinate + 1).apply(ops.FmaOp, span * 0.5, 0 if self.align_corners else -0.5)
        if interpolation == _Interpolation.CUBIC:
            below = point.apply(ops.FloorOp)
            weights = enumerate(cubic_weights(point - below), -1)
            return [self._tap(self._padded(below + n), weight) for n, weight in weights]
        point = self._padded(point)
        if interpolation == _Interpolation.NEAREST:
            return [self._tap(point.apply(ops.RoundEvenOp), point.like(1))]
        below = point.apply(ops.FloorOp)
        return [self._tap(below, 1 - (point - below)), self._tap(below + 1, point - below)]

    def _span(self) -> Scalar:
        return self.b.scalar(self.extent - self.align_corners, self.b.result.dtype.computed)

    def _last(self) -> Scalar:
        return self.b.scalar(self.extent - 1, self.b.result.dtype.computed)

    def _padded(self, point: Scalar) -> Scalar:
        if self.padding == _Padding.ZEROS:
            return point
        if self.padding == _Padding.REFLECTION:
            edge, period = 0 if self.align_corners else -0.5, self._span() * 2
            along = abs(point - edge).libm("fmod", period)
            point = along.minimum(period - along) + edge
        return (point > 0).select(point.minimum(self._last()), 0)

    def _tap(self, point: Scalar, weight: Scalar) -> _Tap:
        is_inside = (point >= 0) & (point <= self._last())
        return _Tap(self.b.position(is_inside.select(point, 0), self.extent), weight, is_inside)


@lowers("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(
    b: KernelBuilder,
    input: Tensor,
    grid: Tensor,
    interpolation_mode: int,
    padding_mode: int,
    align_corners: bool,
) -> Tensor:
    require_outputs(b, input.shape[2:])
    samplers = [_Sampler(b, extent, padding_mode, align_corners) for extent in input.shape[2:]]

    def element(sample: Expr, channel: Expr, *at: Expr) -> Scalar:
        def term(taps: tuple[_Tap, ...]) -> Scalar:
            value = input[sample, channel, *(tap.position for tap in taps)]
            is_inside = reduce(Scalar.__and__, (tap.is_inside for tap in taps))
            weight = reduce(Scalar.__mul__, (tap.weight for tap in reversed(taps)))
            if len(taps) == 3:  # in a volume, PyTorch lets a NaN coordinate give 0
                return is_inside.select(value * weight, 0)
            return is_inside.select(value, 0) * weight

        axes = [  # the grid holds the last axis first
            sampler.taps(grid[sample, *at, len(at) - 1 - n], interpolation_mode)
            for n, sampler in enumerate(samplers)
        ]
        return reduce(Scalar.__add__, map(term, itertools.product(*axes)))

    return b.define(element)
