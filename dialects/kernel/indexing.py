"""The ops in a kernel's body that work with indices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Self

from xdsl.dialects.builtin import AnyFloat, IndexType, IntegerType, UnitAttr, i64
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from ..index import Expr, Shape, Var, lies_within
from ..syntax import (
    AxisReader,
    ExprsAttr,
    format_shape,
    parse_expr,
    parse_value,
    slot,
    with_value_names,
)
from ..tensor import TensorType, type_of


class IndexingOp(IRDLOperation):
    """An op with index expressions over axes. The axes are its last operands."""

    exprs = prop_def(ExprsAttr)
    traits = traits_def(Pure())

    @classmethod
    def at(
        cls,
        index: Sequence[Expr],
        values: Mapping[Var, SSAValue],
        result: Attribute,
        *leading: SSAValue,
    ) -> Self:
        used = dict.fromkeys(v for expr in index for v in expr.variables if not v.is_size)
        slots = {variable: slot(position) for position, variable in enumerate(used)}
        return cls.create(
            operands=[*leading, *(values[variable] for variable in used)],
            result_types=[result],
            properties={"exprs": ExprsAttr(tuple(expr.rename(slots) for expr in index))},
        )

    @property
    def axis_operands(self) -> Sequence[SSAValue]:
        return [operand for operand in self.operands if isinstance(operand.type, IndexType)]

    def index(self, axes: Mapping[SSAValue, Expr]) -> Shape:
        """The op's index expressions, with each axis replaced by its expression in `axes`."""
        slots = {slot(n): axes[operand] for n, operand in enumerate(self.axis_operands)}
        return tuple(expr.substitute(slots) for expr in self.exprs.data)

    def printed_index(self, printer: Printer) -> list[Expr]:
        return [with_value_names(printer, expr, self.axis_operands) for expr in self.exprs.data]


@irdl_op_definition
class LoadOp(IndexingOp):
    """One element of a tensor. The index is in bounds by construction.

    If it is `padded`, the index may lie outside, and the element there is 0.
    """

    name = "kernel.load"

    source = operand_def(TensorType)
    axes = var_operand_def(IndexType)
    padded = opt_prop_def(UnitAttr)
    result = result_def(IntegerType | AnyFloat)

    @property
    def source_type(self) -> TensorType:
        return type_of(self.source)

    @property
    def is_lookup(self) -> bool:
        return any(isinstance(axis.owner, PositionOp) for axis in self.axes)

    @staticmethod
    def of(
        source: SSAValue,
        index: Sequence[Expr],
        values: Mapping[Var, SSAValue],
        padded: UnitAttr | None = None,
    ) -> LoadOp:
        load = LoadOp.at(index, values, type_of(source).dtype.scalar, source)
        load.padded = padded
        return load

    def redirected(
        self, source: SSAValue, index: Sequence[Expr], values: Mapping[Var, SSAValue]
    ) -> LoadOp:
        """A load of the same element from another tensor, with this one's padding and location."""
        load = LoadOp.of(source, index, values, self.padded)
        load.location = self.location
        return load

    def unproved(self, index: Shape) -> list[int]:
        """The dimensions in which `index` may lie in the padding."""
        dimensions = enumerate(zip(index, self.source_type.shape, strict=True))
        return [n for n, (at, extent) in dimensions if self.padded and not lies_within(at, extent)]

    def verify_(self) -> None:
        type = self.source_type
        if len(self.exprs.data) != type.rank or self.result.type != type.dtype.scalar:
            raise VerifyException(f"the index or the result does not fit {type.text}")

    def print(self, printer: Printer) -> None:
        printer.print_string(" padded " if self.padded else " ")
        printer.print_ssa_value(self.source)
        printer.print_string(format_shape(self.printed_index(printer)))

    @classmethod
    def parse(cls, parser: Parser) -> LoadOp:
        padded = UnitAttr() if parser.parse_optional_keyword("padded") else None
        source, reader = parse_value(parser), AxisReader(parser)
        if not isinstance(source.type, TensorType):
            parser.raise_error("kernel.load reads a tensor")
        index = parser.parse_comma_separated_list(parser.Delimiter.SQUARE, reader.expr)
        return LoadOp.of(source, index, reader.values, padded)


@irdl_op_definition
class IndexOp(IndexingOp):
    """The value of an index expression, as an i64."""

    name = "kernel.index"

    axes = var_operand_def(IndexType)
    result = result_def(i64)

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {format_shape(self.printed_index(printer))}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        reader = AxisReader(parser)
        with parser.in_square_brackets():
            return cls.at([reader.expr()], reader.values, i64)


@irdl_op_definition
class PositionOp(IRDLOperation):
    """Turns an i64 into an axis to gather at, clamped so that no data can lead out of bounds."""

    name = "kernel.position"

    value = operand_def(i64)
    limit = prop_def(ExprsAttr)
    result = result_def(IndexType)
    traits = traits_def(Pure())

    def __init__(self, value: SSAValue, extent: Expr) -> None:
        super().__init__(
            operands=[value], result_types=[IndexType()], properties={"limit": ExprsAttr((extent,))}
        )

    @property
    def extent(self) -> Expr:
        return self.limit.data[0]

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_ssa_value(self.value)
        printer.print_string(f" < {self.extent}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        value = parse_value(parser)
        parser.parse_punctuation("<")
        return cls(value, parse_expr(parser))
