"""Operators that work on one element at a time."""

import math
import operator
from collections.abc import Callable

from xdsl.dialects import math as ops
from xdsl.ir import Operation

from ....dialects.aten.call import AtenOp
from ....dialects.index import Expr
from ....dialects.native import ErfInvOp, NormalCdfOp
from ....dialects.tensor import DType
from ..builder import KernelBuilder, Tensor
from ..scalar import Scalar
from .table import binary, lowers, pointwise, unary


def _on_floats(op: Callable[..., Operation]) -> Callable[[Scalar], Scalar]:
    return lambda x: x.apply(op) if x.dtype.is_float else x


def sigmoid(x: Scalar) -> Scalar:
    return 1 / (1 + (-x).apply(ops.ExpOp))


def relu(x: Scalar) -> Scalar:
    return (x < 0).select(0, x)


unary("_to_copy", lambda x: x)
unary("neg", operator.neg)
unary("reciprocal", lambda x: 1 / x)
unary("sqrt", _on_floats(ops.SqrtOp))
unary("rsqrt", lambda x: 1 / x.apply(ops.SqrtOp))
unary("floor", _on_floats(ops.FloorOp))
unary("ceil", _on_floats(ops.CeilOp))
unary("trunc", _on_floats(ops.TruncOp))
unary("round", _on_floats(ops.RoundEvenOp))
unary("abs", abs)
unary("sign", lambda x: (x > 0).select(x.like(1), (x < 0).select(x.like(-1), 0)))
unary("angle", lambda x: x.is_nan.select(x, (x < 0).select(x.like(math.pi), 0)))
for function in (
    *(ops.ExpOp, ops.Exp2Op, ops.ExpM1Op, ops.LogOp, ops.Log2Op, ops.Log10Op, ops.Log1pOp),
    *(ops.SinOp, ops.CosOp, ops.TanOp, ops.AsinOp, ops.AcosOp, ops.AtanOp, ops.ErfOp),
    *(ops.SinhOp, ops.CoshOp, ops.TanhOp, ops.AsinhOp, ops.AcoshOp, ops.AtanhOp),
):
    unary(function.name.removeprefix("math."), _on_floats(function))
unary("erfc", lambda x: x.libm("erfc"))
unary("lgamma", lambda x: x.libm("lgamma"))
unary("erfinv", _on_floats(ErfInvOp))
unary("sigmoid", sigmoid)
unary("silu", lambda x: x / (1 + (-x).apply(ops.ExpOp)))
unary("relu", relu)
unary("isnan", lambda x: x.is_nan, promotes=True)
unary("isinf", lambda x: abs(x.to(DType.f64)).equals(math.inf), promotes=True)
unary(
    "signbit",
    lambda x: (x.like(1).apply(ops.CopySignOp, x) if x.dtype.is_float else x) < 0,
    promotes=True,
)
unary("bitwise_not", operator.invert)
unary("logical_not", operator.invert)

binary("mul", operator.mul, unrounded="other")
binary("div", operator.truediv, unrounded="other")
binary("maximum", Scalar.maximum)
binary("minimum", Scalar.minimum)
binary("fmax", lambda x, y: x.is_nan.select(y, y.is_nan.select(x, x.maximum(y))))
binary("fmin", lambda x, y: x.is_nan.select(y, y.is_nan.select(x, x.minimum(y))))
binary("atan2", lambda y, x: y.apply(ops.Atan2Op, x))
binary("hypot", lambda x, y: x.libm("hypot", y))
binary("copysign", lambda x, y: x.apply(ops.CopySignOp, y))
for family in ("bitwise", "logical"):
    binary(f"{family}_and", operator.and_)
    binary(f"{family}_or", operator.or_)
    binary(f"{family}_xor", operator.xor)
for relation in ("eq", "ne", "lt", "le", "gt", "ge"):
    binary(relation, lambda x, y, relation=relation: x.compare(relation, y), promotes=True)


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
    """Like `clamp`, in one instruction for each constant bound. A NaN bound is applied last."""
    raised = (input < min_val).select(min_val, input)
    clamped = (raised > max_val).select(max_val, raised)
    return min_val.is_nan.select(min_val, max_val.is_nan.select(max_val, clamped))


@pointwise("leaky_relu", unrounded="negative_slope")
def leaky_relu(input: Scalar, negative_slope: Scalar) -> Scalar:
    return (input > 0).select(input, input * negative_slope)


@pointwise("elu")
def elu(input: Scalar, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Scalar:
    below = (input * input_scale).apply(ops.ExpM1Op) * (alpha * scale)
    return (input > 0).select(input * scale, below)


@pointwise("round.decimals")
def round_to_decimals(input: Scalar, decimals: int) -> Scalar:
    power = 10.0 ** abs(decimals)
    if decimals < 0:
        return (input / power).apply(ops.RoundEvenOp) * power
    return (input * power).apply(ops.RoundEvenOp) / power


@pointwise("gelu")
def gelu(input: Scalar, approximate: str = "none") -> Scalar:
    if approximate == "tanh":
        inner = math.sqrt(2 / math.pi) * (input + 0.044715 * (input * input * input))
        return 0.5 * input * (1 + inner.apply(ops.TanhOp))
    if input.dtype.computed is DType.f32:
        return input * input.apply(NormalCdfOp)
    return 0.5 * input * (1 + (input * math.sqrt(0.5)).apply(ops.ErfOp))


@lowers("where")
def where(b: KernelBuilder, condition: Tensor, input: Tensor, other: Tensor) -> Tensor:
    def element(*i: Expr) -> Scalar:
        if_true, if_false = (b.operand(side, i, b.result.dtype) for side in (input, other))
        return condition.broadcast(*i).select(if_true, if_false)

    return b.define(element)
