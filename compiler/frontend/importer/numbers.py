"""Imports the Python numbers that a model computes from sizes and from `.item()`.

An integer is an index expression, over data-dependent sizes if need be. A float is a float64 tensor
without axes.
"""

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from xdsl.ir import SSAValue

from ....dialects.index import Expr, at_most, equal, maximum, minimum
from ....dialects.tensor import DType, TensorType
from ..capture.limits import MOST_AXES
from ..fx.calls import DTYPES, SYMBOLIC, Unsupported
from ..shapes.expressions import as_python, function_name, parse, read_expression
from ..shapes.sizes import Sizes
from .builder import GraphBuilder

_UNARY = [
    "abs",
    "floor",
    "ceil",
    "trunc",
    "round",
    "sqrt",
    "exp",
    "log",
    "log2",
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "sinh",
    "cosh",
    "tanh",
]
_BINARY: dict[Any, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Mod: "remainder"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
    **dict.fromkeys([ast.And, "min"], "minimum"),
    **dict.fromkeys([ast.Or, "max"], "maximum"),
}
_KEEPS_POSITIVE = {"float", "floor", "ceil", "trunc", "round", "sqrt", "min", "max", "size"}


class Numbers:
    def __init__(self, g: GraphBuilder, sizes: Sizes) -> None:
        self._g, self._sizes = g, sizes
        # By export's symbol, or by the text of what had to be computed in floats.
        self._integers: dict[str, Expr] = {}
        self._floats: dict[str, SSAValue] = {}

    @contextmanager
    def scope(self) -> Iterator[None]:
        """The scope of a region: the numbers that are defined inside it are forgotten on exit."""
        outside = dict(self._integers), dict(self._floats)
        try:
            yield
        finally:
            self._integers, self._floats = outside

    def type(self, tensor: Any) -> TensorType:
        """The IR type of one of export's example tensors."""
        if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided:
            raise Unsupported("a value that is not a dense tensor")
        if not tensor.is_cpu:
            raise Unsupported(f"a tensor on the device {tensor.device}")
        if tensor.ndim > MOST_AXES:
            raise Unsupported(f"a tensor of rank {tensor.ndim} (the limit is {MOST_AXES})")
        if tensor.dtype not in DTYPES:
            raise Unsupported(f"the dtype {str(tensor.dtype).removeprefix('torch.')}")
        return TensorType.of(DTYPES[tensor.dtype], map(self.integer, tensor.shape))

    def integer(self, number: int | torch.SymInt) -> Expr:
        return Expr.of(number) if isinstance(number, int) else self._read(parse(as_python(number)))

    def slack(self, condition: str) -> Expr:
        try:
            return self._read(parse(condition))
        except Unsupported:  # it compares floats
            return self._g.size_from_data(self._float(parse(condition)), "holds") - 1

    def operand(self, number: Any) -> Any:
        if isinstance(number, torch.SymFloat):
            return self._float(parse(as_python(number)))
        if isinstance(number, torch.SymBool):
            return minimum(maximum(self.slack(as_python(number)) + 1, 0), 1)
        return self.integer(number) if isinstance(number, torch.SymInt) else number

    def tensor(self, number: Any) -> SSAValue:
        if isinstance(value := self.operand(number), SSAValue):
            return value
        is_bool, is_float = isinstance(number, bool | torch.SymBool), isinstance(number, float)
        dtype = DType.bool if is_bool else DType.f64 if is_float else DType.i64
        return self._g.call("scalar_tensor", dtype, [], s=value)

    def unknown(self, number: Any) -> list[Any]:
        """The symbols in `number` that are not yet bound to a value."""
        symbols = number.node.expr.free_symbols if isinstance(number, SYMBOLIC) else ()
        known = self._integers, self._floats, self._sizes.meanings
        return [symbol for symbol in symbols if not any(str(symbol) in table for table in known)]

    def learn(self, number: Any, value: Expr) -> None:
        """Binds export's symbol for a data-dependent size to `value`.

        If export has instead inferred what the size must be, this adds a check for that.
        """
        if self.unknown(number) and number.node.expr.is_Symbol:
            self._integers[as_python(number)] = value
        else:
            expected = self.integer(number)
            self._g.require(equal(value, expected), f"needs {value} to be {expected}")

    def item(self, number: Any, tensor: SSAValue) -> None:
        """Imports `tensor.item()`, for which export has the symbolic value `number`."""
        g, symbols, tensor = self._g, self.unknown(number), self._g.reshape(tensor, [])
        if isinstance(number, torch.SymFloat):
            self._floats |= dict.fromkeys(map(str, symbols), g.cast(tensor, DType.f64))
        elif isinstance(number, torch.SymBool):
            self._integers |= dict.fromkeys(map(str, symbols), g.size_from_data(tensor, "item"))
        elif isinstance(number, torch.SymInt):
            ranges = map(number.node.shape_env.var_to_range.get, symbols)
            value, below = self._both_signs(tensor, "item")
            if any(bounds is not None and bounds.lower >= 0 for bounds in ranges):
                g.require(-below, "needs a number from .item() that is not negative")
                below = Expr()
            self.learn(number, value - below)

    def _both_signs(self, number: SSAValue, name: str) -> tuple[Expr, Expr]:
        """An integer's positive and negative parts as two sizes, since a size is never negative."""
        g, whole = self._g, self._g.cast(number, DType.i64)
        negated = g.call("neg", DType.i64, [], input=whole)
        return g.size_from_data(whole, name), g.size_from_data(negated, f"minus_{name}")

    def _read(self, node: ast.expr) -> Expr:
        return read_expression(node, self._variable)

    def _variable(self, node: ast.expr) -> Expr:
        if (text := ast.unparse(node)) in self._integers:
            return self._integers[text]
        is_call = isinstance(node, ast.Call) and function_name(node) in (
            "floor",
            "ceil",
            "trunc",
            "round",
        )
        if not is_call and not isinstance(node, ast.IfExp):
            return self._sizes.variable(node)
        number = self._float(node)
        if all(map(self._keeps_positive, ast.walk(node))):
            self._integers[text] = self._g.size_from_data(number, "rounded")
        else:
            self._integers[text] = Expr.__sub__(*self._both_signs(number, "rounded"))
        return self._integers[text]

    def _keeps_positive(self, part: ast.AST) -> bool:
        if isinstance(part, ast.Name):
            return part.id not in self._floats and at_most(0, self._integers.get(part.id, 0))
        if isinstance(part, ast.Call):
            return function_name(part) in _KEEPS_POSITIVE
        return not isinstance(part, ast.Sub | ast.USub)

    def _float(self, node: ast.expr) -> SSAValue:
        """Emits the ops that compute an expression in float64. A condition gives 0 or 1."""

        def call(name: str, **arguments: Any) -> SSAValue:
            return self._g.call(name, DType.f64, [], **arguments)

        def join(key: Any, operands: list[ast.expr]) -> SSAValue:
            return reduce(
                lambda a, b: call(_BINARY[key], input=a, other=b), map(self._float, operands)
            )

        match node:
            case ast.Name(symbol) if symbol in self._floats:
                return self._floats[symbol]
            case ast.Constant(int(number) | float(number)):
                return call("scalar_tensor", s=number)
            case ast.UnaryOp(ast.USub(), operand):
                return call("neg", input=self._float(operand))
            case ast.UnaryOp(ast.Not(), operand):
                return call("eq", input=self._float(operand), other=0)
            case ast.BinOp(base, ast.Pow(), exponent):
                return call("pow", input=self._float(base), exponent=self._float(exponent))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if (
                type(op) in _BINARY
            ):
                return join(type(op), [left, right])
            case ast.BoolOp(op, operands):
                return join(type(op), operands)
            case ast.IfExp(test, if_true, if_false):
                condition, input, other = map(self._float, (test, if_true, if_false))
                return call("where", condition=condition, input=input, other=other)
            case ast.Call(args=[operand]) if function_name(node) == "float":
                return self._float(operand)
            case ast.Call(args=[operand]) if function_name(node) in _UNARY:
                return call(function_name(node), input=self._float(operand))
            case ast.Call(args=operands) if function_name(node) in _BINARY:
                return join(function_name(node), operands)
            case ast.Call():
                raise Unsupported(f"the number {ast.unparse(node)}")
        return call("scalar_tensor", s=self._read(node))
