"""Reads export's sizes and its conditions on them, which both print as Python expressions."""

import ast
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from ...dialects.index import Expr, maximum, minimum
from .calls import Unsupported


# A condition becomes its slack: an expression that is negative exactly where the condition fails.
def _equal(a: Expr, b: Expr) -> Expr:
    return minimum(a - b, b - a)


def _unequal(a: Expr, b: Expr) -> Expr:
    return maximum(a - b, b - a) - 1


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


_OPERATORS: dict[Any, Callable[[Expr, Expr], Expr]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: _power,
    **dict.fromkeys([ast.FloorDiv, "FloorDiv"], _by_positive(operator.floordiv)),
    **dict.fromkeys([ast.Mod, "Mod", "PythonMod"], _by_positive(operator.mod)),
    **dict.fromkeys([ast.And, ast.BitAnd, "min", "Min"], minimum),
    **dict.fromkeys([ast.Or, ast.BitOr, "max", "Max"], maximum),
    **dict.fromkeys([ast.Eq, "Eq"], _equal),
    **dict.fromkeys([ast.NotEq, "Ne"], _unequal),
    ast.Lt: lambda a, b: b - a - 1,
    ast.LtE: lambda a, b: b - a,
    ast.Gt: lambda a, b: a - b - 1,
    ast.GtE: lambda a, b: a - b,
}


def read_expression(text: str, variable: Callable[[ast.expr], Expr]) -> Expr:
    """An integer's value, or a condition's slack. `variable` reads names and subscripts."""

    def join(key: Any, operands: list[ast.expr]) -> Expr:
        if key not in _OPERATORS:
            raise Unsupported
        return reduce(_OPERATORS[key], map(read, operands))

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
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return join(type(op), [left, right])
            case ast.BoolOp(op, operands):
                return join(type(op), operands)
            case ast.Call(ast.Name(name), operands):
                return join(name, operands)
        return variable(node)

    try:
        return read(ast.parse(text, mode="eval").body)
    except (Unsupported, SyntaxError):
        raise Unsupported(f"the size expression {text}") from None
