"""Reads export's sizes and its conditions on them, which both print as Python expressions.

A condition becomes its slack: an expression that is negative exactly where the condition fails.
"""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, reduce
from types import CodeType
from typing import Any

import sympy
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from ....dialects.index import Expr, at_most, ceil_div, equal, maximum, minimum, unequal
from ..fx.calls import SYMBOLIC, Unsupported
from ..fx.layouts import formula_of
from ..torch_compat import PythonPrinter


class _Printer(PythonPrinter):
    def _print_Float(self, expr: Any) -> str:
        return repr(float(expr))  # SymPy's 15 digits do not read back exactly


def as_python(number: Any) -> str:
    """The text of a SymInt, a SymFloat, a SymBool or a plain number."""
    expr = number.node.expr if isinstance(number, SYMBOLIC) else number
    return _Printer().doprint(expr) if getattr(expr, "args", ()) else str(expr)


@lru_cache(4096)
def _compiled(formula: Any) -> CodeType:
    return compile(as_python(formula), "<size>", "eval")


def evaluate(formula: Any, values: Mapping[str, Any]) -> Any:
    return eval(_compiled(formula), dict(SYMPY_INTERP), values)


def shape_of(node: Node) -> list[Any]:
    """The shape of a node's tensor, as SymPy formulas."""
    return [sympy.sympify(formula_of(extent)) for extent in node.meta["val"].shape]


def function_name(call: ast.Call) -> str:
    """The bare name of the called function, such as `float` for `torch.sym_float`.

    Guards say `torch.sym_float` and `math.floor`, where sizes say `float` and `floor`.
    """
    return ast.unparse(call.func).rpartition(".")[2].removeprefix("_").removeprefix("sym_")


def _by_positive(divide: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    def checked(a: Expr, b: Expr) -> Expr:
        if b.constant is not None and b.constant < 0:
            return divide(-a, -b) * (1 if divide is operator.floordiv else -1)
        return divide(a, b)

    return checked


def _power(base: Expr, exponent: Expr) -> Expr:
    if exponent.constant is None or exponent.constant < 0:
        raise Unsupported
    return reduce(operator.mul, [base] * exponent.constant, Expr.of(1))


def _is_dense(sizes: Sequence[Expr], strides: Sequence[Expr]) -> Expr:
    """An expression that is 1 if the layout is non-overlapping and dense, and otherwise 0.

    Export asks that of a slice that is written to, such as a slice of a cache.
    """
    if any(stride.constant is None for stride in strides):
        raise Unsupported
    slack, covered = Expr(), Expr.of(1)
    for size, stride in sorted(zip(sizes, strides, strict=True), key=lambda x: x[1].evaluate({})):
        slack = minimum(slack, maximum(equal(size, 1), equal(stride, covered)))
        covered *= size
    return maximum(slack + 1, 0)


def _masked(a: Expr, b: Expr) -> Expr:
    """`a & b`, where one of them is a constant, as in `(n + 7) & ~7`."""
    number, mask = (a, b.constant) if b.constant is not None else (b, a.constant)
    if mask is None:
        raise Unsupported
    if mask < 0:
        return number - _masked(number, Expr.of(~mask))
    runs = (run.span() for run in re.finditer("1+", f"{mask:b}"[::-1]))
    return sum((number % (1 << end) - number % (1 << start) for start, end in runs), Expr())


def _is_condition(node: ast.expr) -> bool:
    match node:
        case ast.BinOp(operand, ast.BitAnd() | ast.BitOr()) | ast.UnaryOp(ast.Invert(), operand):
            return _is_condition(operand)
        case ast.Compare() | ast.BoolOp() | ast.UnaryOp(ast.Not()) | ast.Constant(bool()):
            return True
    return False


_IS_DENSE = "IsNonOverlappingAndDenseIndicator"
_OPERATORS: dict[Any, Callable[[Expr, Expr], Expr]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: _power,
    ast.FloorDiv: _by_positive(operator.floordiv),
    ast.Mod: _by_positive(operator.mod),
    ast.BitAnd: _masked,
    ast.BitOr: lambda a, b: a + b - _masked(a, b),
    **dict.fromkeys([ast.And, "min"], minimum),
    **dict.fromkeys([ast.Or, "max"], maximum),
    ast.Eq: equal,
    ast.NotEq: unequal,
    ast.Lt: lambda a, b: b - a - 1,
    ast.LtE: lambda a, b: b - a,
    ast.Gt: lambda a, b: a - b - 1,
    ast.GtE: lambda a, b: a - b,
}


# Products and sums of sizes with such fractions, whose denominators are powers of two, are exact.
_LARGEST_EXACT_PART = 1 << 12


def parse(text: str) -> ast.expr:
    try:
        return ast.parse(text, mode="eval").body
    except SyntaxError:
        raise Unsupported(f"the size expression {text}") from None


def read_expression(root: ast.expr, other: Callable[[ast.expr], Expr]) -> Expr:
    """Converts an integer to an `Expr`, or a condition to its slack.

    `other` reads names, and any syntax that is not handled here.
    """

    def read(node: ast.expr) -> Expr:
        match node:
            case ast.Constant(bool(holds)):
                return Expr.of(0 if holds else -1)
            case ast.Constant(int(number)):
                return Expr.of(number)
            case ast.UnaryOp(ast.USub(), operand):
                return -read(operand)
            case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
                return -read(operand) - 1
            case ast.BinOp(left, op, right) if _is_condition(node):
                key, operands = ast.And if isinstance(op, ast.BitAnd) else ast.Or, [left, right]
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                key, operands = type(op), [left, right]
            case ast.BoolOp(op, operands):
                key = type(op)
            case ast.Call(args=[number]) if function_name(node) in ("floor", "ceil", "trunc"):
                with suppress(Unsupported):
                    return rounded(function_name(node), number)
                return other(node)
            case ast.Call(args=operands) if function_name(node) == _IS_DENSE:
                numbers = list(map(read, operands))
                return _is_dense(numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :])
            case ast.Call(args=operands):
                key = function_name(node)
            case _:
                return other(node)
        return reduce(_OPERATORS[key], map(read, operands)) if key in _OPERATORS else other(node)

    def rounded(direction: str, number: ast.expr) -> Expr:
        match number:
            case ast.BinOp(left, ast.Div(), right):
                (a, b), (c, d) = fraction(left), fraction(right)
                above, below = a * d, c * b
            case _:
                above, below = fraction(number)
        if not at_most(1, below) or (direction == "trunc" and not at_most(0, above)):
            raise Unsupported
        return ceil_div(above, below) if direction == "ceil" else above // below

    def fraction(node: ast.expr) -> tuple[Expr, int]:
        """The numerator and the denominator of a float that is computed without rounding."""
        match node:
            case ast.Constant(float(number)) if math.isfinite(number):
                above, below = number.as_integer_ratio()
                if max(above, below) <= _LARGEST_EXACT_PART:
                    return Expr.of(above), below
            case ast.Call(args=[size]) if function_name(node) == "float":
                return read(size), 1
            case ast.BinOp(left, ast.Mult() | ast.Add() as op, right):
                (a, b), (c, d) = fraction(left), fraction(right)
                return a * c if isinstance(op, ast.Mult) else a * d + c * b, b * d
        return read(node), 1

    try:
        return read(root)
    except Unsupported:
        raise Unsupported(f"the size expression {ast.unparse(root)}") from None
