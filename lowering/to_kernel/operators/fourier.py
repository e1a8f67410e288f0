"""Fourier transforms. The frontend passes a complex tensor as its two parts.

A `kernel.fourier` takes a short length with small factors. A long transform is made of two such
kernels, and one of any other length is a convolution, which two transforms compute.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from xdsl.dialects import math as ops

from ....dialects.index import Expr, Index, Shape, at_most, maximum, minimum, product
from ....dialects.kernel.transforms import LONGEST_FOURIER, FourierMode, is_smooth
from ....dialects.tensor import DType
from ..builder import KernelBuilder, Tensor
from ..scalar import Scalar
from .table import lowers
from .views import moved, replaced, reshaped

Parts: TypeAlias = Sequence[Tensor]
Pair: TypeAlias = Sequence[Scalar]

F64, I64 = DType.f64, DType.i64
# Each signal takes one lane. Fewer than this, or longer ones, are better seen as matrices.
FEWEST_SIGNALS, LONGEST_WHOLE = 8, 2048
SHORTEST_SPLIT = 256


def _kernel(
    b: KernelBuilder, mode: FourierMode, extents: Sequence[Index], element: Callable[..., Pair]
) -> list[Tensor]:
    result = b.fourier(mode, tuple(map(Expr.of, extents)), element)
    parts = range(1 if mode == "to_real" else 2)
    return [b.map(result.shape[1:], lambda *i: result[n, *i], result.dtype) for n in parts]


def _in_one_kernel(parts: Parts, axis: int, mode: FourierMode) -> list[Tensor]:
    shape = parts[0].shape
    extents = product(shape[:axis]), shape[axis], product(shape[axis + 1 :])
    if extents[2] != 1 and at_most(extents[2], FEWEST_SIGNALS - 1):
        last = _in_one_kernel([moved(x, axis, -1) for x in parts], len(shape) - 1, mode)
        return [moved(x, -1, axis) for x in last]
    signals = [reshaped(part, extents) for part in parts]
    results = _kernel(parts[0].builder, mode, extents, lambda *i: [x[i] for x in signals])
    return [reshaped(x, replaced(shape, axis, x.shape[1])) for x in results]


def _fits_one_kernel(shape: Shape, axis: int, length: int | None) -> bool:
    if length is None or not is_smooth(length) or length > LONGEST_WHOLE:
        return False
    signals = product(replaced(shape, axis, 1))
    return length < SHORTEST_SPLIT or not at_most(signals, FEWEST_SIGNALS - 1)


def _times(x: Pair, y: Pair) -> Pair:
    return x[0] * y[0] - x[1] * y[1], x[0] * y[1] + x[1] * y[0]


def _at(parts: Parts, *index: Index) -> Pair:
    return [part[index] for part in parts]


def _on_circle(b: KernelBuilder, shape: Sequence[Index], turns: Callable[..., Scalar]) -> Parts:
    """A table of exp(2 pi i * turns)."""
    return [
        b.map(shape, lambda *i: (turns(*i) * math.tau).apply(op), b.result.dtype)
        for op in (ops.CosOp, ops.SinOp)
    ]


def _as_matrices(rows: Parts, height: Expr, width: Expr, sign: int) -> list[Tensor]:
    """The transform of rows of height * width numbers, by Bailey's four steps."""
    b, count = rows[0].builder, rows[0].shape[0]
    mode, length = "forward" if sign < 0 else "backward", height * width
    columns = _along([reshaped(x, [count, height, width]) for x in rows], 1, sign, is_part=True)
    twiddles = _on_circle(
        b, [height, width], lambda k, j: b.scalar(k * j * sign, F64) / b.integer(length)
    )

    def twiddled(n: Expr, j: Expr, k: Expr) -> Pair:
        return _times(_at(columns, n, k, j), _at(twiddles, k, j))

    results = _kernel(b, mode, [count, width, height], twiddled)
    return [reshaped(part, [count, length]) for part in results]


def _split(length: int) -> tuple[Expr, Expr]:
    """A height and a width that are as even as a length's factors, and one kernel, allow."""
    width = next(n for n in range(min(math.isqrt(length), LONGEST_WHOLE), 0, -1) if length % n == 0)
    return Expr.of(length // width), Expr.of(width)


def _room_to_convolve(b: KernelBuilder, length: Expr) -> tuple[Expr, Expr]:
    """A height and a width with small factors, whose product is at least 2 * length - 1."""
    if length.constant is not None:
        least = 2 * length.constant - 1
        sizes = (odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5, 9, 15, 25))
        return _split(min(sizes))
    b.require(length - 1, f"a length of {length} not to be 0")
    b.require(LONGEST_FOURIER**2 // 2 - length, f"a length of {LONGEST_FOURIER**2 // 2} or less")

    def side(name: str, first: int) -> Expr:
        """The sides double in turn, whenever the room is too small."""

        def size() -> Scalar:
            total = b.integer(1)
            for bit in range(first, 2 * (LONGEST_FOURIER.bit_length() - 1), 2):
                total <<= b.integer(2 * length - 1) > 1 << bit
            return total

        return b.size_from_data(b.map([], size, I64), name)

    return side("height", 0), side("width", 1)


def _by_convolution(rows: Parts, sign: int) -> list[Tensor]:
    """Bluestein's method. As 2jk = j² + k² - (k - j)², a transform convolves with a chirp."""
    b, dtype, (count, length) = rows[0].builder, rows[0].dtype, rows[0].shape
    height, width = _room_to_convolve(b, length)
    room = height * width

    def turns(k: Expr) -> Scalar:
        square, period = b.integer(k) * b.integer(k), b.integer(2 * length)
        return (square - square.quotient(period) * period).to(F64) / period * sign

    def tabulated(extents: Sequence[Index], element: Callable[..., Pair]) -> Parts:
        return [b.map(extents, lambda *i: element(*i)[part], dtype) for part in (0, 1)]

    def transformed(parts: Parts, sign: int) -> Parts:
        if room.constant is not None:
            return _along(parts, 1, sign)
        return _as_matrices(parts, height, width, sign)

    def response(_: Expr, k: Expr) -> Pair:
        real, imag = _at(chirp, minimum(maximum(minimum(k, room - k), 0), length - 1))
        return real / b.integer(room), -imag / b.integer(room)

    chirp = _on_circle(b, [length], turns)
    chirped = tabulated([count, length], lambda n, k: _times(_at(rows, n, k), _at(chirp, k)))
    padded = tabulated([count, room], lambda *i: [b.load(x, i, padded=True) for x in chirped])
    spectrum, gains = transformed(padded, -1), transformed(tabulated([1, room], response), -1)
    filtered = tabulated([count, room], lambda n, k: _times(_at(spectrum, n, k), _at(gains, 0, k)))
    convolved = transformed(filtered, 1)

    def result(n: Expr, k: Expr) -> Pair:
        is_unproved = room.constant is None  # it is always inside, but only a constant shows that
        return _times([b.load(x, [n, k], padded=is_unproved) for x in convolved], _at(chirp, k))

    return list(tabulated([count, length], result))


def _along(parts: Parts, axis: int, sign: int, is_part: bool = False) -> list[Tensor]:
    """The transform along an axis. As a part of a longer one, a dynamic length is a power of 2."""
    shape, length = parts[0].shape, parts[0].shape[axis].constant
    if _fits_one_kernel(shape, axis, length) or (is_part and length is None):
        return _in_one_kernel(parts, axis, "forward" if sign < 0 else "backward")
    last = [moved(part, axis, -1) for part in parts]
    rows = [reshaped(part, [product(part.shape[:-1]), shape[axis]]) for part in last]
    if length is not None and is_smooth(length):
        results = _as_matrices(rows, *_split(length), sign)
    else:
        results = _by_convolution(rows, sign)
    return [moved(reshaped(part, last[0].shape), -1, axis) for part in results]


def _over(parts: Parts, dims: Sequence[int], sign: int) -> Parts:
    for axis in dims:
        parts = _along(parts, axis, sign)
    return parts


def _pairs_up(shape: Shape, axis: int) -> bool:
    """Whether one kernel takes these real signals, as complex ones of half the length."""
    length = shape[axis].constant
    return length is not None and length % 2 == 0 and _fits_one_kernel(shape, axis, length // 2)


def _normalised(parts: Parts, signal: Shape, dims: Sequence[int], power: int) -> list[Tensor]:
    """`parts` divided by `n ** (power / 2)`, for a signal of size `n` along `dims`."""
    b, count = parts[0].builder, product(signal[axis] for axis in dims)

    def scaled(x: Scalar) -> Scalar:
        size = b.scalar(count, F64)
        return x * (1 / (size if power == 2 else size.apply(ops.SqrtOp)))

    return [b.define(lambda *i: scaled(part[i]) if power else part[i]) for part in parts]


@lowers("_fft_c2c")
def complex_to_complex(
    b: KernelBuilder, input: Sequence[Tensor], dim: Sequence[int], normalization: int, forward: bool
) -> list[Tensor]:
    return _normalised(_over(input, dim, -1 if forward else 1), b.result.shape, dim, normalization)


@lowers("_fft_r2c")
def real_to_complex(
    b: KernelBuilder, input: Tensor, dim: Sequence[int], normalization: int, onesided: bool
) -> list[Tensor]:
    if onesided and _pairs_up(input.shape, dim[-1]):
        parts = _in_one_kernel([input], dim[-1], "from_real")
    else:
        whole = _along([input, b.fill(input.shape, 0, input.dtype)], dim[-1], -1)
        parts = [b.define(lambda *i: part[i]) for part in whole]
    return _normalised(_over(parts, dim[:-1], -1), input.shape, dim, normalization)


@lowers("_fft_c2r")
def complex_to_real(
    b: KernelBuilder,
    input: Sequence[Tensor],
    dim: Sequence[int],
    normalization: int,
    last_dim_size: Index,
) -> Tensor:
    axis, shape, halves = dim[-1], b.result.shape, _over(input, dim[:-1], 1)

    def whole(half: Tensor, is_imaginary: bool) -> Tensor:
        def element(*i: Expr) -> Scalar:
            mirror = last_dim_size - i[axis]
            value = half[replaced(i, axis, minimum(i[axis], mirror))]
            if not is_imaginary:
                return value
            k, beyond = b.integer(i[axis]), b.integer(i[axis] - mirror)
            return (k.equals(0) | beyond.equals(0)).select(0, (beyond > 0).select(-value, value))

        return b.define(element)

    if _pairs_up(shape, axis):
        needed = replaced(shape, axis, shape[axis] // 2 + 1)
        parts = [b.map(needed, lambda *i: half[i], half.dtype) for half in halves]
        (signal,) = _in_one_kernel(parts, axis, "to_real")
    else:
        signal, _ = _along([whole(halves[0], False), whole(halves[1], True)], axis, 1)
    return _normalised([signal], shape, dim, normalization)[0]
