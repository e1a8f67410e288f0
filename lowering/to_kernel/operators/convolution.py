"""Convolution, as a product of the input's windows with the weights.

A product works on tensors whose channels come last, between two views. choose-layouts makes those
views cancel from one convolution to the next, and fold-padding removes the padded copy.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from ....dialects.index import Expr, Shape, at_most, flatten, product, unflatten
from ....dialects.tensor import DType, TensorType
from ...compilation import is_finite
from ...kernel.axes import WIDEST_DEPTHWISE_GROUP
from ...to_loops.schedules.products.blocking import LONGEST_K_BLOCK
from ..builder import KernelBuilder, Tensor
from ..scalar import Scalar
from .placements import padded
from .pooling import per_axis, require_outputs
from .table import lowers
from .views import moved, reshaped
from .windows import Phases, Window

# Fewer channels than this neither fill a vector nor make a loop worth its start.
FEW_CHANNELS = 8
# Each phase of a depthwise transposed convolution gets a kernel, if they are no more than this.
MOST_DEPTHWISE_PHASES = 8
# The most elements in a picture that PyTorch unfolds into a matrix, and does not give to oneDNN.
MOST_UNFOLDED = 20480


@lowers("convolution")
def convolution(
    b: KernelBuilder,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    _, _, *extents = b.result.shape
    require_outputs(b, extents)
    options = (per_axis(x, len(extents)) for x in (padding, stride, dilation))
    sides = list(zip(extents, weight.shape[2:], *options, strict=True))
    axes = list(itertools.starmap(Phases, sides)) if transposed else []
    layer = _Layer(input, weight, bias, groups, transposed, math.prod(a.count for a in axes))

    def sums(is_careful: bool) -> Tensor:
        if transposed:
            return _interleaved(replace(layer, is_careful=is_careful), axes)
        return replace(layer, is_careful=is_careful).sums(list(itertools.starmap(Window, sides)))

    # Zeros stand for the padding, but an infinite weight would make NaN of them.
    if (constant := b.weights.of(weight.value)) is not None:
        computed = sums(not is_finite(constant))
    elif transposed and b.result.dtype.is_float:
        computed = b.branch(_is_all_finite(weight), partial(sums, False), partial(sums, True))
    else:
        computed = sums(False)

    def result(sample: Expr, channel: Expr, *pixel: Expr) -> Scalar:
        if transposed:
            pixel = tuple(at + axis.cropped for at, axis in zip(pixel, axes, strict=True))
        return computed[layer.in_order(sample, unflatten(channel, layer.planes), pixel)]

    return b.define(result)


@dataclass(frozen=True)
class _Layer:
    """A convolution's operands, and the form of kernel that suits their sizes."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    groups: int
    transposed: bool
    phases: int
    is_careful: bool = False
    """Whether to multiply only the pixels that PyTorch multiplies."""

    @property
    def b(self) -> KernelBuilder:
        return self.input.builder

    @property
    def inputs(self) -> Expr:
        return self.input.shape[1] // self.groups

    @property
    def outputs(self) -> Expr:
        return self.b.result.shape[1] // self.groups

    @property
    def is_depthwise(self) -> bool:
        """Whether the groups are so narrow that a vector of channels should span several."""
        return (
            self.groups > 1
            and self.outputs in (1, 2, 4, WIDEST_DEPTHWISE_GROUP)
            and at_most(FEW_CHANNELS, self.groups * self.outputs)
            and at_most(self.inputs, WIDEST_DEPTHWISE_GROUP)
            and at_most(self.inputs * product(self.weight.shape[2:]), LONGEST_K_BLOCK)
            and self.phases <= MOST_DEPTHWISE_PHASES
        )

    @property
    def is_narrow(self) -> bool:
        return at_most(self.inputs + 1, FEW_CHANNELS) and not self.is_depthwise

    @property
    def is_product(self) -> bool:
        """From few channels to one, as in a blur, vectors do better along the image's rows."""
        is_blur = self.is_narrow and self.outputs == 1
        return self.b.result.dtype.is_float and self.inputs != 0 and not is_blur

    @property
    def planes(self) -> Shape:
        """The extents of the axes that the result's channels get."""
        if self.is_depthwise or 1 in (self.groups, self.outputs):
            return (self.groups * self.outputs,)
        return Expr.of(self.groups), self.outputs

    def in_order(self, sample: Expr, planes: Shape, pixel: Sequence[Expr]) -> Shape:
        return (sample, *pixel, *planes) if self.is_product else (sample, *planes, *pixel)

    def parts_of(self, index: Shape) -> tuple[Expr, Shape, Shape]:
        """The inverse of `in_order`."""
        sample, rest, n = index[0], index[1:], len(self.planes)
        return (sample, rest[-n:], rest[:-n]) if self.is_product else (sample, rest[:n], rest[n:])

    def sums(self, windows: Sequence[Window]) -> Tensor:
        """The results, with an axis for each window's positions, and one for its phases."""
        b, inputs, taps = self.b, self.inputs, tuple(window.taps for window in windows)
        # From few channels, as in a photograph, the inner loop runs along the window.
        is_thin = self.is_narrow and product(taps) != 1
        place = -1 if self.is_product and not is_thin else 1
        image = _surrounded(moved(self.input, 1, place), windows, place)
        counts = _pixels_that_count(self, windows) if self.is_careful else None

        def element(*i: Expr) -> Scalar:
            sample, planes, at = self.parts_of(i)
            group, output = divmod(channel := flatten(planes, self.planes), self.outputs)
            places = list(zip(windows, _positions_and_phases(windows, at), strict=True))

            def pixel_at(k: Shape) -> list[Expr]:
                steps = zip(places, k[1:] if is_thin else k[:-1], strict=True)
                return [position * w.stride + tap * w.dilation for (w, (position, _)), tap in steps]

            def factors(*k: Expr) -> tuple[Scalar, Scalar]:
                member, *tap = k if is_thin else (k[-1], *k[:-1])
                source, pixel = group * inputs + member, pixel_at(k)
                value = image[(sample, source, *pixel) if place == 1 else (sample, *pixel, source)]
                pair = (source, output) if self.transposed else (channel, member)
                own = (w.weight_at(t, n) for (w, (_, n)), t in zip(places, tap, strict=True))
                return value, self.weight[*pair, *own]

            def term(*k: Expr) -> Scalar:
                both = Scalar.__mul__(*factors(*k))
                return both if counts is None else counts[0, 0, *pixel_at(k)].select(both, 0)

            depth = (inputs, *taps) if is_thin else (*taps, inputs)
            if self.is_product and counts is None:
                total = b.contract(depth, factors)
            else:
                total = b.sum(depth, term, b.result.dtype)
            return total if self.bias is None else total + self.bias[channel]

        pixel = [x for w in windows for x in (w.positions, Expr.of(len(w.phases)))[: _rank(w)]]
        return b.map(self.in_order(b.result.shape[0], self.planes, pixel), element, b.result.dtype)


def _rank(window: Window) -> int:
    """A window's number of axes in the result. A single phase gets none of its own."""
    return min(len(window.phases), 2)


def _positions_and_phases(windows: Sequence[Window], pixel: Shape) -> list[tuple[Expr, Expr]]:
    at = iter(pixel)
    return [(next(at), (next(at) if _rank(w) == 2 else Expr()) + w.phases[0]) for w in windows]


def _interleaved(layer: _Layer, axes: Sequence[Phases]) -> Tensor:
    """The lines of a transposed convolution. write-in-place stores each product straight there."""
    b, has_gaps = layer.b, any(axis.has_gaps for axis in axes)
    shape = layer.in_order(b.result.shape[0], layer.planes, [axis.length for axis in axes])
    parts = list(itertools.product(*(axis.windows(apart=layer.is_depthwise) for axis in axes)))
    if len(parts) == 1 and not has_gaps:
        return reshaped(layer.sums(parts[0]), shape)

    def only_bias(*i: Expr) -> tuple[Shape, Scalar]:
        channel = flatten(layer.parts_of(i)[1], layer.planes)
        return i, b.scalar(0, b.result.dtype) if layer.bias is None else layer.bias[channel]

    def placed(windows: Sequence[Window], part: Tensor, *i: Expr) -> tuple[Shape, Scalar]:
        sample, planes, at = layer.parts_of(i)
        pairs = zip(axes, _positions_and_phases(windows, at), strict=True)
        return layer.in_order(sample, planes, [axis.place(*pair) for axis, pair in pairs]), part[i]

    lines: Tensor | TensorType = TensorType.of(b.result.dtype, shape)
    if has_gaps:
        lines = b.scatter("distinct", lines, shape, only_bias)
    for windows in parts:
        part = layer.sums(windows)
        lines = b.scatter("distinct", lines, part.shape, partial(placed, windows, part))
    assert isinstance(lines, Tensor)
    return lines


def _is_all_finite(weight: Tensor) -> Tensor:
    b = weight.builder

    def zeros_add_up() -> Scalar:
        return b.sum(weight.shape, lambda *i: weight[i] * 0, weight.dtype.computed).equals(0)

    return b.map([], zeros_add_up, DType.bool)


def _pixels_that_count(layer: _Layer, windows: Sequence[Window]) -> Tensor:
    """A mask of the pixels of the padded image that PyTorch multiplies by the weights.

    Its transposed convolutions multiply only real pixels. So do the others in float32, unless it
    unfolds a single small picture, with its padding.
    """
    b, input = layer.b, layer.input
    batch, _, *sides = input.shape
    real = _surrounded(b.fill([1, 1, *sides], True, DType.bool), windows, 1)
    if layer.transposed:
        return real
    if input.dtype is not DType.f32:
        return b.fill(real.shape, True, DType.bool)
    is_wide = len(windows) > 1 and all(at_most(4, window.taps) for window in windows[-2:])
    if layer.groups > 1 or is_wide:
        return real

    def counts(*i: Expr) -> Scalar:
        is_small = b.integer(product(input.shape[:4])) <= MOST_UNFOLDED
        return real[i] | (b.integer(batch).equals(1) & is_small)

    return b.map(real.shape, counts, DType.bool)


def _surrounded(image: Tensor, windows: Sequence[Window], channels_at: int) -> Tensor:
    """`image` with all the padding that the windows read."""
    shape, starts = list(image.shape), [Expr()] * image.rank
    for n, window in enumerate(windows, 2 if channels_at == 1 else 1):
        starts[n] = Expr.of(window.padding)
        if window.padding != 0 or _may_overrun(window, shape[n]):
            shape[n] = window.reach
    is_whole = tuple(shape) == image.shape and all(start == 0 for start in starts)
    return image if is_whole else padded(image, shape, starts, 0)


def _may_overrun(window: Window, extent: Expr) -> bool:
    """Whether a window may read past the input. Unpadded, only a transposed convolution's can."""
    return window.stride == 1 and not at_most(window.reach, extent)
