"""Convolution, as a product of the input's windows with the weights.

A product works on tensors whose channels come last, between two views. choose-layouts makes those
views cancel from one convolution to the next, and fold-padding removes the padded copy.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ....dialects.index import Expr, Index, Shape, at_most, product
from ....dialects.tensor import DType
from ...compilation import is_finite
from ...to_loops.schedules.products.blocking import LONGEST_K_BLOCK
from ..builder import KernelBuilder, Tensor
from ..scalar import Scalar
from .placements import padded, placed
from .pooling import per_axis, require_outputs
from .table import lowers
from .views import moved

# Fewer channels than this neither fill a vector nor make a loop worth its start.
FEW_CHANNELS = 8
# The most elements in a picture that PyTorch unfolds into a matrix, and does not give to oneDNN.
MOST_UNFOLDED = 20480


@dataclass(frozen=True)
class _Axis:
    """How the window moves along one axis. Each of its positions gives `phases` results."""

    positions: Expr
    taps: Expr
    padding: Index
    weight_at: Callable[[Expr, Expr], Expr] = lambda tap, phase: tap
    stride: int = 1
    dilation: int = 1
    spacing: int = 1
    """The distance between the input's elements (input dilation), with zeros in the gaps."""
    phases: int = 1
    cropped: int = 0
    """The number of leading results that are dropped."""

    @staticmethod
    def transposed(extent: Expr, taps: Expr, padding: int, stride: int, dilation: int) -> "_Axis":
        """A transposed convolution's axis, as a plain one with a flipped window and dilated input.

        If the stride divides the window, the results that meet the same gaps form a phase. Each
        phase then has its own part of the weights, and needs no gaps.
        """
        if dilation != 1 or taps % stride != 0:
            start = (taps - 1) * dilation - padding
            return _Axis(extent, taps, start, lambda tap, _: taps - 1 - tap, 1, dilation, stride)
        taps, (skipped, cropped) = taps // stride, divmod(padding, stride)
        return _Axis(
            (extent - 1 + cropped) // stride + 1,
            taps,
            taps - 1 - skipped,
            lambda tap, phase: (taps - 1 - tap) * stride + phase,
            phases=stride,
            cropped=cropped,
        )

    @property
    def reach(self) -> Expr:
        return (self.positions - 1) * self.stride + (self.taps - 1) * self.dilation + 1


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
    batch, channels, *extents = b.result.shape
    require_outputs(b, extents)
    options = (per_axis(x, len(extents)) for x in (padding, stride, dilation))
    axes = [
        _Axis.transposed(extent, taps, pad, step, gap)
        if transposed
        else _Axis(extent, taps, pad, stride=step, dilation=gap)
        for extent, taps, pad, step, gap in zip(extents, weight.shape[2:], *options, strict=True)
    ]
    inputs, outputs = input.shape[1] // groups, channels // groups
    window = tuple(axis.taps for axis in axes)

    is_depthwise = inputs == outputs == 1 and groups >= FEW_CHANNELS
    is_depthwise &= at_most(product(window), LONGEST_K_BLOCK) and all(a.phases == 1 for a in axes)
    is_narrow = at_most(inputs + 1, FEW_CHANNELS) and not is_depthwise
    # From few channels to one, as in a blur, vectors do better to run along the image's rows.
    is_product = b.result.dtype.is_float and inputs != 0 and not (is_narrow and outputs == 1)
    # From few channels, as in a photograph, the inner loop runs along the window.
    is_thin = is_narrow and product(window) != 1
    place = -1 if is_product and not is_thin else 1
    image = _surrounded(moved(input, 1, place), axes, place)

    def element(
        counts: Tensor | None, sample: Expr, group: Expr, output: Expr, *at: Expr
    ) -> Scalar:
        def pixel_at(k: Shape) -> list[Expr]:
            steps = zip(axes, at[::2], k[1:] if is_thin else k[:-1], strict=True)
            return [position * a.stride + tap * a.dilation for a, position, tap in steps]

        def factors(*k: Expr) -> tuple[Scalar, Scalar]:
            channel, *taps = k if is_thin else (k[-1], *k[:-1])
            source, pixel = group * inputs + channel, pixel_at(k)
            value = image[sample, source, *pixel] if place == 1 else image[sample, *pixel, source]
            pair = (source, output) if transposed else (group * outputs + output, channel)
            steps = zip(axes, taps, at[1::2], strict=True)
            return value, weight[*pair, *(a.weight_at(tap, phase) for a, tap, phase in steps)]

        def term(*k: Expr) -> Scalar:
            both = Scalar.__mul__(*factors(*k))
            return both if counts is None else counts[0, 0, *pixel_at(k)].select(both, 0)

        depth = (inputs, *window) if is_thin else (*window, inputs)
        if is_product and counts is None:
            total = b.contract(depth, factors)
        else:
            total = b.sum(depth, term, b.result.dtype)
        return total if bias is None else total + bias[group * outputs + output]

    # Groups, outputs and phases get no axis of their own where there is only one.
    kinds = [batch, Expr.of(groups), outputs]
    full = [*kinds, *(Expr.of(extent) for a in axes for extent in (a.positions, a.phases))]
    pixels = [n for n in range(3, len(full)) if n % 2 or full[n] != 1]
    planes = [n for n in (1, 2) if full[n] != 1] or [2]
    order = [0, *pixels, *planes] if is_product else [0, *planes, *pixels]

    def point(i: Shape) -> list[Expr]:
        return [i[order.index(n)] if n in order else Expr() for n in range(len(full))]

    def sums(counts: Tensor | None = None) -> Tensor:
        shape = [full[n] for n in order]
        return b.map(shape, lambda *i: element(counts, *point(i)), b.result.dtype)

    def careful_sums() -> Tensor:
        return sums(_pixels_that_count(input, axes, groups, transposed))

    # Zeros stand for the padding and the gaps, but an infinite weight would make NaN of them.
    if (constant := b.weights.of(weight.value)) is not None:
        computed = sums() if is_finite(constant) else careful_sums()
    elif transposed and b.result.dtype.is_float:
        computed = b.branch(_is_all_finite(weight), sums, careful_sums)
    else:
        computed = sums()

    def result(sample: Expr, channel: Expr, *pixel: Expr) -> Scalar:
        at = (x for a, p in zip(axes, pixel, strict=True) for x in divmod(p + a.cropped, a.phases))
        index = [sample, *divmod(channel, outputs), *at]
        return computed[[index[n] for n in order]]

    return b.define(result)


def _is_all_finite(weight: Tensor) -> Tensor:
    b = weight.builder

    def zeros_add_up() -> Scalar:
        return b.sum(weight.shape, lambda *i: weight[i] * 0, weight.dtype.computed).equals(0)

    return b.map([], zeros_add_up, DType.bool)


def _pixels_that_count(
    input: Tensor, axes: Sequence[_Axis], groups: int, transposed: bool
) -> Tensor:
    """A mask of the pixels of the padded image that PyTorch multiplies by the weights.

    Its transposed convolutions multiply only real pixels. So do the others in float32, unless it
    unfolds a single small picture, with its padding.
    """
    b, (batch, _, *sides) = input.builder, input.shape
    real = _surrounded(b.fill([1, 1, *sides], True, DType.bool), axes, 1)
    if transposed:
        return real
    if input.dtype is not DType.f32:
        return b.fill(real.shape, True, DType.bool)
    is_wide = len(axes) > 1 and all(at_most(4, axis.taps) for axis in axes[-2:])
    if groups > 1 or is_wide:
        return real

    def counts(*i: Expr) -> Scalar:
        is_small = b.integer(product(input.shape[:4])) <= MOST_UNFOLDED
        return real[i] | (b.integer(batch).equals(1) & is_small)

    return b.map(real.shape, counts, DType.bool)


def _surrounded(image: Tensor, axes: Sequence[_Axis], channels_at: int) -> Tensor:
    """`image` with all the zeros that the windows read: the padding, and the gaps of a dilation."""
    b, first = image.builder, 2 if channels_at == 1 else 1
    shape, starts, steps = list(image.shape), list[Index]([0] * image.rank), [1] * image.rank
    for n, axis in enumerate(axes, first):
        starts[n], steps[n] = axis.padding, axis.spacing
        if axis.padding != 0 or axis.spacing != 1 or _may_overrun(axis, shape[n]):
            shape[n] = axis.reach
    if any(step != 1 for step in steps):
        return placed(image, shape, starts, steps, lambda *_: b.scalar(0, image.dtype))
    is_whole = tuple(shape) == image.shape and all(start == 0 for start in starts)
    return image if is_whole else padded(image, shape, starts, 0)


def _may_overrun(axis: _Axis, extent: Expr) -> bool:
    """Whether a window may read past the input. Unpadded, only a transposed convolution's can."""
    return axis.stride == 1 and not at_most(axis.reach, extent)
