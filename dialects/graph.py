"""The frame around the `aten` and `kernel` levels: the function, its weights and its sizes.

graph.func @main(%x: f32[batch, 64]) sizes(batch in 1 to 256) {
  %fc.weight = graph.weight "fc.weight" : f32[10, 64]
  ...
  graph.return %y
}
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Block, Data, Dialect, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.traits import HasParent, IsTerminator, Pure
from xdsl.utils.exceptions import VerifyException

from .index import Expr
from .syntax import ExprsAttr, parse_expr, parse_text, parse_values
from .tensor import TensorType, parse_tensor_type, type_of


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
class FuncOp(IRDLOperation):
    """The model. After memory planning, `arena` holds the bytes that one call needs."""

    name = "graph.func"

    body = region_def("single_block")
    sizes = prop_def(SizesAttr)
    arena = opt_prop_def(ExprsAttr)

    def __init__(self, block: Block, sizes: Sequence[SizeRange]) -> None:
        super().__init__(regions=[Region(block)], properties={"sizes": SizesAttr(tuple(sizes))})

    @staticmethod
    def of(module: ModuleOp) -> FuncOp:
        (function,) = (op for op in module.ops if isinstance(op, FuncOp))
        return function

    @property
    def block(self) -> Block:
        return self.body.block

    @property
    def terminator(self) -> ReturnOp:
        assert isinstance(self.block.last_op, ReturnOp)
        return self.block.last_op

    def verify_(self) -> None:
        if not isinstance(self.block.last_op, ReturnOp):
            raise VerifyException("the body must end in graph.return")
        if any(size.least < 1 for size in self.sizes.data):
            raise VerifyException("a dynamic size starts at 1 or more")
        declared = {size.name for size in self.sizes.data}
        values = [*self.block.args, *(result for op in self.block.ops for result in op.results)]
        for value in values:
            if not isinstance(value.type, TensorType):
                raise VerifyException(f"{value.type} is not a tensor type")
            for name in (v.name for extent in value.type.shape for v in extent.variables):
                if name not in declared:
                    raise VerifyException(f"{value.type.text} uses the undeclared size {name}")

    def print(self, printer: Printer) -> None:
        def print_input(value: SSAValue) -> None:
            printer.print_ssa_value(value)
            printer.print_string(f": {type_of(value).text}")

        printer.print_string(" @main")
        with printer.in_parens():
            printer.print_list(self.block.args, print_input)
        if self.sizes.data:
            printer.print_string(" sizes")
            self.sizes.print_parameter(printer)
        if self.arena is not None:
            printer.print_string(f" arena({self.arena.data[0]})")
        printer.print_string(" ")
        printer.print_region(self.body, print_entry_block_args=False)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        def parse_input() -> Parser.Argument:
            argument = parser.parse_argument(expect_type=False)
            parser.parse_punctuation(":")
            return argument.resolve(parse_tensor_type(parser))

        parser.parse_symbol_name()
        inputs = parser.parse_comma_separated_list(parser.Delimiter.PAREN, parse_input)
        sizes = SizesAttr.parse_parameter(parser) if parser.parse_optional_keyword("sizes") else ()
        arena = None
        if parser.parse_optional_keyword("arena"):
            with parser.in_parens():
                arena = ExprsAttr((parse_expr(parser),))
        function = cls(parser.parse_region(inputs).detach_block(0), sizes)
        function.arena = arena
        return function


@irdl_op_definition
class WeightOp(IRDLOperation):
    """A constant tensor. Its numbers stay out of the IR, in a table under `key`."""

    name = "graph.weight"

    key = prop_def(StringAttr)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    def __init__(self, key: str, type: TensorType) -> None:
        super().__init__(result_types=[type], properties={"key": StringAttr(key)})

    def verify_(self) -> None:
        if any(extent.constant is None for extent in self.result.type.shape):
            raise VerifyException("a weight has a static shape")

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_string_literal(self.key.data)
        printer.print_string(f" : {self.result.type.text}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        key = parse_text(parser)
        parser.parse_punctuation(":")
        return cls(key, parse_tensor_type(parser))


@irdl_op_definition
class RequireOp(IRDLOperation):
    """A condition on the sizes that the graph assumes. A call that breaks it is refused."""

    name = "graph.require"

    slack = prop_def(ExprsAttr)
    message = prop_def(StringAttr)

    def __init__(self, slack: Expr, message: str) -> None:
        super().__init__(properties={"slack": ExprsAttr((slack,)), "message": StringAttr(message)})

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.slack.data[0]} >= 0, ")
        printer.print_string_literal(self.message.data)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        slack = parse_expr(parser)
        for token in (">", "=", "0", ","):
            parser.parse_characters(token)
        return cls(slack, parse_text(parser))


@irdl_op_definition
class ReturnOp(IRDLOperation):
    name = "graph.return"

    values = var_operand_def(TensorType)
    traits = traits_def(IsTerminator(), HasParent(FuncOp))

    def __init__(self, values: Sequence[SSAValue]) -> None:
        super().__init__(operands=[values])

    def print(self, printer: Printer) -> None:
        printer.print_string(" " if self.values else "")
        printer.print_list(self.values, printer.print_ssa_value)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls(parse_values(parser))


Graph = Dialect(
    "graph", [FuncOp, WeightOp, RequireOp, ReturnOp], [TensorType, SizesAttr, ExprsAttr]
)
