"""Operators that work on one element at a time."""

import math
import operator
from collections.abc import Callable
from typing import Any

from xdsl.dialects import math as ops
from xdsl.ir import Operation

from ...dialects.aten.call import AtenOp, Number
from ...dialects.index import Expr
from ...dialects.tensor import DType
from ..kernel_builder import KernelBuilder, Tensor
from ..scalar import Scalar
from .table import lowers, pointwise


def _unary(name: str, formula: Callable[[Scalar], Scalar], promotes: bool = False) -> None:
    @pointwise(name, promotes)
    def element(input: Scalar) -> Scalar:
        return formula(input)


def _binary(name: str, formula: Callable[[Scalar, Scalar], Scalar], **options: Any) -> None:
    @pointwise(name, **options)
    def element(input: Scalar, other: Scalar) -> Scalar:
        return formula(input, other)


def _on_floats(op: Callable[..., Operation]) -> Callable[[Scalar], Scalar]:
    return lambda x: x.apply(op) if x.dtype.is_float else x


_unary("_to_copy", lambda x: x)
_unary("neg", operator.neg)
_unary("reciprocal", lambda x: 1 / x)
_unary("sqrt", _on_floats(ops.SqrtOp))
_unary("rsqrt", lambda x: 1 / x.apply(ops.SqrtOp))
_unary("exp", _on_floats(ops.ExpOp))
_unary("log", _on_floats(ops.LogOp))
_unary("erf", _on_floats(ops.ErfOp))
_unary("tanh", _on_floats(ops.TanhOp))
_unary("sin", _on_floats(ops.SinOp))
_unary("cos", _on_floats(ops.CosOp))
_unary("floor", _on_floats(ops.FloorOp))
_unary("ceil", _on_floats(ops.CeilOp))
_unary("abs", lambda x: x.apply(ops.AbsFOp) if x.dtype.is_float else (x < 0).select(-x, x))
_unary("sigmoid", lambda x: 1 / (1 + (-x).apply(ops.ExpOp)))
_unary("silu", lambda x: x / (1 + (-x).apply(ops.ExpOp)))
_unary("relu", lambda x: (x < 0).select(x.like(0), x))
_unary("isnan", lambda x: x.compare("ne", x), promotes=True)
_unary("bitwise_not", operator.invert)
_unary("logical_not", operator.invert)

_binary("mul", operator.mul, unrounded="other")
_binary("div", operator.truediv, unrounded="other")
_binary("maximum", Scalar.maximum)
_binary("minimum", Scalar.minimum)
for family in ("bitwise", "logical"):
    _binary(f"{family}_and", operator.and_)
    _binary(f"{family}_or", operator.or_)
    _binary(f"{family}_xor", operator.xor)
for relation in ("eq", "ne", "lt", "le", "gt", "ge"):
    _binary(relation, lambda x, y, relation=relation: x.compare(relation, y), promotes=True)


def _symbolic_alpha(op: AtenOp) -> str | None:
    return "a dynamic size as alpha" if isinstance(op.arguments["alpha"], Expr) else None


@pointwise("add", refusal=_symbolic_alpha)
def add(input: Scalar, other: Scalar, alpha: float = 1) -> Scalar:
    return input + (other if alpha == 1 else other * alpha)


@pointwise("sub", refusal=_symbolic_alpha)
def sub(input: Scalar, other: Scalar, alpha: float = 1) -> Scalar:
    return input - (other if alpha == 1 else other * alpha)


@pointwise("clamp")
def clamp(input: Scalar, min: Scalar | None = None, max: Scalar | None = None) -> Scalar:
    raised = input if min is None else input.maximum(min)
    return raised if max is None else raised.minimum(max)


@pointwise("hardtanh")
def hardtanh(input: Scalar, min_val: Scalar, max_val: Scalar) -> Scalar:
    return clamp(input, min_val, max_val)


@pointwise("leaky_relu", unrounded="negative_slope")
def leaky_relu(input: Scalar, negative_slope: Scalar) -> Scalar:
    return (input > 0).select(input, input * negative_slope)


@pointwise("gelu")
def gelu(input: Scalar, approximate: str = "none") -> Scalar:
    if approximate == "tanh":
        inner = math.sqrt(2 / math.pi) * (input + 0.044715 * (input * input * input))
        return 0.5 * input * (1 + inner.apply(ops.TanhOp))
    return 0.5 * input * (1 + (input * math.sqrt(0.5)).apply(ops.ErfOp))


@lowers("where")
def where(b: KernelBuilder, condition: Tensor, input: Tensor, other: Tensor) -> Tensor:
    def element(*i: Expr) -> Scalar:
        if_true, if_false = (b.operand(side, i, b.result.dtype) for side in (input, other))
        return condition.broadcast(*i).select(if_true, if_false)

    return b.define(element)


# PyTorch takes the same short cuts, so these also round as it does.
_POWERS: dict[float, Callable[[Scalar], Scalar]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.apply(ops.SqrtOp),
    -0.5: lambda x: 1 / x.apply(ops.SqrtOp),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def _integer_power(op: AtenOp) -> str | None:
    supported = op.result.type.dtype.is_float or op.arguments["exponent"] in (1, 2, 3)
    return None if supported else "integers, and an exponent other than 1, 2 or 3"


@lowers("pow", refusal=_integer_power)
def power(b: KernelBuilder, input: Tensor | Number, exponent: Tensor | Number) -> Tensor:
    def element(*i: Expr) -> Scalar:
        base = b.operand(input, i, b.result.dtype)
        takes_roots = b.result.dtype is not DType.f16  # where PyTorch gives inf for (-inf) ** 0.5
        if (
            isinstance(exponent, int | float)
            and exponent in _POWERS
            and (takes_roots or exponent % 1 == 0)
        ):
            return _POWERS[exponent](base)
        return base.apply(ops.PowFOp, b.operand(exponent, i, b.result.dtype))

    return b.define(element)
