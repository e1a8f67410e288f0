"""Fourier transforms, in float64. The frontend passes a complex tensor as its two parts."""

import math
from collections.abc import Sequence

from xdsl.dialects import math as ops

from ....dialects.index import Expr, Index, Shape, minimum, product
from ....dialects.tensor import DType
from ..builder import KernelBuilder, Tensor
from ..scalar import Scalar
from .table import lowers
from .views import replaced, reshaped

F64 = DType.f64
# A stage costs a pass over memory, and a multiplication for each element and each unit of radix.
LARGEST_COMPOSITE_RADIX = 8


def _radices(length: Expr) -> list[Index]:
    """The radix of each FFT stage. A dynamic length has no known factors, so it costs O(n²)."""
    if (rest := length.constant) is None:
        return [length]
    radices: list[Index] = []
    while rest > 1:
        candidates = [*range(LARGEST_COMPOSITE_RADIX, 1, -1), *range(2, math.isqrt(rest) + 1), rest]
        radices.append(radix := next(n for n in candidates if rest % n == 0))
        rest //= radix
    return radices


def _transform(parts: Sequence[Tensor], axis: int, sign: int) -> list[Tensor]:
    """A Stockham FFT along `axis`.

    Each stage turns `rest` transforms of length `done` into fewer, longer ones.
    """
    b, shape = parts[0].builder, parts[0].shape
    outer, length, inner = product(shape[:axis]), shape[axis], product(shape[axis + 1 :])
    cos, sin = (
        b.map(
            [length],
            lambda k: (b.scalar(k, F64) * (sign * math.tau) / b.integer(length)).apply(op),
            F64,
        )
        for op in (ops.CosOp, ops.SinOp)
    )
    done, rest = Expr.of(1), length
    for radix in _radices(length):
        rest //= radix
        real, imag = (reshaped(part, [outer, done, radix, rest * inner], F64) for part in parts)

        def stage(x: Tensor, y: Tensor, sign_of_y: int) -> Tensor:
            def element(row: Expr, high: Expr, low: Expr, j: Expr) -> Scalar:
                def term(k: Expr) -> Scalar:
                    angle = (high * done + low) * k * rest % length
                    return (
                        x[row, low, k, j] * cos[angle] + y[row, low, k, j] * sin[angle] * sign_of_y
                    )

                return b.sum([radix], term, F64)

            return b.map([outer, radix, done, rest * inner], element, F64)

        parts, done = [stage(real, imag, -1), stage(imag, real, 1)], done * radix
    return [reshaped(part, shape, F64) for part in parts]


def _over(parts: Sequence[Tensor], dims: Sequence[int], sign: int) -> Sequence[Tensor]:
    for axis in dims:
        parts = _transform(parts, axis, sign)
    return parts


def _normalised(
    parts: Sequence[Tensor], signal: Shape, dims: Sequence[int], normalization: int
) -> list[Tensor]:
    """`parts` divided by `n ** (normalization / 2)`, for a signal of size `n` along `dims`."""
    b, count = parts[0].builder, product(signal[axis] for axis in dims)
    return [
        b.define(lambda *i: part[i] / b.scalar(count, F64).apply(ops.PowFOp, normalization / 2))
        for part in parts
    ]


@lowers("_fft_c2c")
def complex_to_complex(
    b: KernelBuilder, input: Sequence[Tensor], dim: Sequence[int], normalization: int, forward: bool
) -> list[Tensor]:
    return _normalised(_over(input, dim, -1 if forward else 1), b.result.shape, dim, normalization)


@lowers("_fft_r2c")
def real_to_complex(
    b: KernelBuilder, input: Tensor, dim: Sequence[int], normalization: int, onesided: bool
) -> list[Tensor]:
    parts = _over([input, b.fill(input.shape, 0, F64)], dim, -1)
    return _normalised(parts, input.shape, dim, normalization)


@lowers("_fft_c2r")
def complex_to_real(
    b: KernelBuilder,
    input: Sequence[Tensor],
    dim: Sequence[int],
    normalization: int,
    last_dim_size: Index,
) -> Tensor:
    axis = dim[-1]

    def whole(half: Tensor, mirrored_sign: int) -> Tensor:
        def element(*i: Expr) -> Scalar:
            mirror = last_dim_size - i[axis]
            value = half[replaced(i, axis, minimum(i[axis], mirror))]
            return (b.integer(i[axis]) > b.integer(mirror)).select(value * mirrored_sign, value)

        return b.map(b.result.shape, element, F64)

    real, imag = _over(input, dim[:-1], 1)
    signal, _ = _transform([whole(real, 1), whole(imag, -1)], axis, 1)
    return _normalised([signal], b.result.shape, dim, normalization)[0]
