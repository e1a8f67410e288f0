"""Convolution, as a matrix product of the windows of a padded copy with the weights."""

from collections.abc import Sequence

from ...dialects.index import Expr, product, unflatten
from ..kernel_builder import KernelBuilder, Tensor
from ..scalar import Scalar
from .placements import placed
from .pooling import per_axis, require_outputs
from .products import dot
from .table import lowers
from .views import reshape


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
    window, axes = weight.shape[2:], range(len(extents))
    inputs, outputs = input.shape[1] // groups, channels // groups
    stride, padding, dilation = (per_axis(x, len(axes)) for x in (stride, padding, dilation))
    require_outputs(b, extents)
    reach = [(window[n] - 1) * dilation[n] for n in axes]

    # A transposed convolution is a plain one with a mirrored window, over an input spread apart.
    spacing, stride = (stride, [1] * len(axes)) if transposed else ([1] * len(axes), stride)
    starts = [reach[n] - padding[n] if transposed else padding[n] for n in axes]
    if transposed or any(starts):
        shape = [*input.shape[:2], *((extents[n] - 1) * stride[n] + reach[n] + 1 for n in axes)]
        steps = [1, 1, *spacing]
        input = placed(input, shape, [0, 0, *starts], steps, lambda *_: b.scalar(0, b.result.dtype))

    def element(sample: Expr, group: Expr, output: Expr, *position: Expr) -> Scalar:
        def factors(channel: Expr, *tap: Expr) -> tuple[Scalar, Scalar]:
            at = (position[n] * stride[n] + tap[n] * dilation[n] for n in axes)
            value = input[sample, group * inputs + channel, *at]
            if transposed:
                mirrored = (window[n] - 1 - tap[n] for n in axes)
                return value, weight[group * inputs + channel, output, *mirrored]
            return value, weight[group * outputs + output, channel, *tap]

        taps = inputs, *window
        if outputs == 1:  # a single column would leave all but one lane of a product idle
            total = b.sum(taps, lambda *k: Scalar.__mul__(*factors(*k)), b.result.dtype)
        else:
            total = dot(b, product(taps), lambda k: factors(*unflatten(k, taps)))
        return total if bias is None else total + bias[group * outputs + output]

    return reshape(b, b.map([batch, groups, outputs, *extents], element, b.result.dtype))
