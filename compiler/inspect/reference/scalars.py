"""The arithmetic of a kernel's body, on NumPy arrays. Integers are held as signed."""

import ctypes
import ctypes.util
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from xdsl.dialects import arith
from xdsl.dialects.builtin import FloatAttr, IntegerAttr
from xdsl.ir import Operation

from ....dialects import native
from ....dialects.tensor import DType
from ...analysis.rounding import rounded, widened
from ...frontend.comparison.in_pytorch import erf, erfinv


def converted(array: Any, dtype: DType) -> np.ndarray:
    array = np.asarray(array)
    if array.dtype == dtype.numpy:
        return array
    if array.dtype.names:
        array = array.view(np.uint8) if DType.of(array) is DType.u4 else widened(array)
    return rounded(widened(array), dtype) if dtype is DType.bf16 else array.astype(dtype.numpy)


def _unsigned(x: np.ndarray) -> np.ndarray:
    return x.view(f"u{x.itemsize}")


def _on_unsigned(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*map(_unsigned, operands))


def _in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*map(widened, operands))


def _fma(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    """x * y + z with the errors of both roundings added back, by Dekker's and Knuth's methods.

    A folded table of pixel positions must round as the compiled code would.
    """
    x_high, y_high = ((scaled := n * (2.0**27 + 1)) - (scaled - n) for n in (x, y))
    x_low, y_low, product = x - x_high, y - y_high, x * y
    error = x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low
    total = product + z
    error = error + ((product - (total - (total - product))) + (z - (total - product)))
    return np.where(np.isfinite(error) & (error != 0), total + error, total)


@cache
def _libm(name: str, dtype: DType) -> Callable[..., Any]:
    """A libm function, vectorised over arrays. NumPy lacks some, such as the Bessel functions."""
    suffix, type = ("f", ctypes.c_float) if dtype is DType.f32 else ("", ctypes.c_double)
    signature = ctypes.CFUNCTYPE(type, *[type] * native.LIBM[name])
    function = signature((name + suffix, ctypes.CDLL(ctypes.util.find_library("m"))))
    return np.vectorize(function, otypes=[np.float64])


_RELATIONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_ARITH: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("addf", "addi"), np.add),
    **dict.fromkeys(("subf", "subi"), np.subtract),
    **dict.fromkeys(("mulf", "muli"), np.multiply),
    **dict.fromkeys(("maximumf", "maxsi"), np.maximum),
    **dict.fromkeys(("minimumf", "minsi"), np.minimum),
    **dict.fromkeys(("extf", "truncf", "extsi", "trunci", "sitofp", "fptosi"), np.asarray),
    **dict.fromkeys(("extui", "uitofp"), _unsigned),
    "divf": np.divide,
    "negf": np.negative,
    "divsi": lambda x, y: (x - np.fmod(x, y)) // y,
    "divui": _on_unsigned(np.floor_divide),
    "remui": _on_unsigned(np.remainder),
    "maxui": _on_unsigned(np.maximum),
    "minui": _on_unsigned(np.minimum),
    "andi": np.bitwise_and,
    "ori": np.bitwise_or,
    "xori": np.bitwise_xor,
    "shli": np.left_shift,
    "shrsi": np.right_shift,
    "shrui": _on_unsigned(np.right_shift),
    "select": np.where,
}
_AS_IN_NUMPY = """copysign sqrt floor ceil trunc exp exp2 expm1 log log2 log10 log1p
    sin cos tan sinh cosh tanh asin acos atan atan2 asinh acosh atanh"""
_MATH: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    "absf": np.abs,
    "roundeven": np.rint,
    "powf": np.power,
    "erf": erf,
    "fma": _fma,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"arith.{name}": function for name, function in _ARITH.items()},
    **{f"math.{name}": _in_float64(function) for name, function in _MATH.items()},
    native.ErfInvOp.name: _in_float64(erfinv),
    native.NormalCdfOp.name: _in_float64(lambda x: (1 + erf(x / math.sqrt(2))) / 2),
}


def compute(op: Operation, *operands: np.ndarray) -> np.ndarray:
    dtype = DType.of_scalar(op.results[0].type)
    match op:
        case arith.ConstantOp(value=FloatAttr(value=number) | IntegerAttr(value=number)):
            return converted(number.data, dtype)
        case arith.BitcastOp():
            return operands[0].view(dtype.numpy)
        case arith.CmpiOp() | arith.CmpfOp():
            predicate = native.PREDICATES[op.name][op.predicate.value.data]
            return np.asarray(_compare(predicate, *operands))
        case native.LibmOp():
            return converted(_libm(op.function.data, dtype)(*operands), dtype)
        case _:
            return converted(FUNCTIONS[op.name](*operands), dtype)


def _compare(predicate: str, x: np.ndarray, y: np.ndarray) -> Any:
    """Evaluate a `cmpi` or `cmpf` predicate. A leading u is unsigned, or for floats unordered."""
    relation, is_u = _RELATIONS[predicate[-2:]], predicate.startswith("u")
    if x.dtype.kind == "f":
        return np.where(np.isnan(x) | np.isnan(y), is_u, relation(x, y))
    return _on_unsigned(relation)(x, y) if is_u else relation(x, y)
