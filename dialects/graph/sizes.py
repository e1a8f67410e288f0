"""Dynamic sizes: their ranges, data-dependent sizes, and the conditions on them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Data, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
)
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from ..index import Expr
from ..syntax import ExprsAttr, parse_expr, parse_size_name, parse_text, parse_value
from ..tensor import DType, TensorType, type_of
from .control import ControlOp


@dataclass(frozen=True)
class SizeRange:
    """The values that a dynamic size may take, both ends included."""

    name: str
    least: int
    most: int | None

    def __str__(self) -> str:
        return f"{self.name} in {self.least} to {'inf' if self.most is None else self.most}"


@irdl_attr_definition
class SizesAttr(Data[tuple[SizeRange, ...]]):
    name = "graph.sizes"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[SizeRange, ...]:
        def size_range() -> SizeRange:
            name = parser.parse_identifier()
            parser.parse_keyword("in")
            least = parser.parse_integer()
            parser.parse_keyword("to")
            most = None if parser.parse_optional_keyword("inf") else parser.parse_integer()
            return SizeRange(name, least, most)

        return tuple(parser.parse_comma_separated_list(parser.Delimiter.PAREN, size_range))

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"({', '.join(map(str, self.data))})")


@irdl_op_definition
class SizeOp(IRDLOperation):
    """`graph.size ?count = %total` defines a data-dependent size from one i64, clamped at 0.

    With `at most seq` it is clamped there too, and memory is planned for that before the call.
    """

    name = "graph.size"

    value = operand_def(TensorType)
    size_name = prop_def(StringAttr)
    bound = opt_prop_def(ExprsAttr)

    def __init__(self, name: str, value: SSAValue, most: Expr | None = None) -> None:
        bound = None if most is None else ExprsAttr((most,))
        super().__init__(
            operands=[value], properties={"size_name": StringAttr(name), "bound": bound}
        )

    @property
    def most(self) -> Expr | None:
        return self.bound and self.bound.data[0]

    def verify_(self) -> None:
        if not type_of(self.value).is_single(DType.i64) or not self.size_name.data.startswith("?"):
            raise VerifyException("graph.size gives a single i64 a name that begins with ?")
        if self.most is not None and self.most.is_data_dependent:
            raise VerifyException("the bound of a size must be known before the call")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.size_name.data} = ")
        printer.print_ssa_value(self.value)
        printer.print_string("" if self.most is None else f" at most {self.most}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        found = parse_size_name(parser)
        parser.parse_punctuation("=")
        value = parse_value(parser)
        if not parser.parse_optional_keyword("at"):
            return cls(found, value)
        parser.parse_keyword("most")
        return cls(found, value, parse_expr(parser))


@irdl_op_definition
class RequireOp(IRDLOperation):
    """A condition on the sizes that the graph assumes. A call that breaks it is refused."""

    name = "graph.require"

    slack = prop_def(ExprsAttr)
    message = prop_def(StringAttr)

    def __init__(self, slack: Expr, message: str) -> None:
        super().__init__(properties={"slack": ExprsAttr((slack,)), "message": StringAttr(message)})

    @property
    def is_known_ahead(self) -> bool:
        """Whether it can be checked before the call. Otherwise it is checked where it stands."""
        return not self.slack.data[0].is_data_dependent and not isinstance(
            self.parent_op(), ControlOp
        )

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.slack.data[0]} >= 0, ")
        printer.print_string_literal(self.message.data)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        slack = parse_expr(parser)
        for token in (">", "=", "0", ","):
            parser.parse_characters(token)
        return cls(slack, parse_text(parser))
