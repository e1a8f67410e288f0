"""Compile-time arithmetic is done in float64, and rounded once to the dtype that is stored."""

import numpy as np

from ...bfloat16 import to_bfloat16, without_bfloat16
from ...dialects.tensor import DType

_MANTISSA_BITS = {DType.bf16: 7, DType.f16: 10, DType.f32: 23, DType.f64: 52}


def spacing(dtype: DType) -> float:
    """The machine epsilon of `dtype`: the distance from 1 to the next number."""
    return 2.0 ** -_MANTISSA_BITS[dtype]


def widened(array: np.ndarray) -> np.ndarray:
    """`array` converted to float64."""
    with np.errstate(invalid="ignore"):
        return without_bfloat16(array).astype(np.float64)


def rounded(wide: np.ndarray, dtype: DType) -> np.ndarray:
    """`wide` rounded to a float dtype, to nearest with ties to even. Overflow gives infinity."""
    with np.errstate(all="ignore"):
        if dtype is not DType.bf16:
            return np.asarray(wide).astype(dtype.numpy)
        # Going through float32 would round twice. bfloat16 has its exponents, so count in steps.
        exponent = np.maximum(np.frexp(wide)[1] - 1, np.finfo(np.float32).minexp)
        step = np.ldexp(spacing(dtype), exponent)
        return to_bfloat16(np.asarray(np.rint(wide / step) * step, np.float32))
