"""The base class of ops with axes and a body, and their terminator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Self

from xdsl.dialects.builtin import IndexType
from xdsl.ir import Attribute, Block, BlockArgument, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    prop_def,
    region_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsTerminator, Pure
from xdsl.utils.exceptions import VerifyException

from ..index import Expr, Shape
from ..syntax import ExprsAttr, parse_expr, parse_values


@irdl_op_definition
class YieldOp(IRDLOperation):
    name = "kernel.yield"

    values = var_operand_def()
    traits = traits_def(IsTerminator(), Pure())

    def __init__(self, *values: SSAValue) -> None:
        super().__init__(operands=[values])

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_list(self.values, printer.print_ssa_value)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls(*parse_values(parser))


class LoopOp(IRDLOperation):
    """An op whose body is evaluated at every point of a box. The block's arguments are its axes."""

    YIELDS: ClassVar[Sequence[int]] = (1,)
    """How many values its body may yield."""

    box = prop_def(ExprsAttr)
    body = region_def("single_block")

    @classmethod
    def over(
        cls, extents: Shape, block: Block, results: Sequence[Attribute], **properties: Attribute
    ) -> Self:
        properties = {"box": ExprsAttr(extents), **properties}
        return cls.create(regions=[Region(block)], result_types=results, properties=properties)

    @property
    def extents(self) -> Shape:
        return self.box.data

    @property
    def block(self) -> Block:
        return self.body.block

    @property
    def axes(self) -> tuple[SSAValue, ...]:
        return self.block.args

    @property
    def yielded(self) -> Sequence[SSAValue]:
        return yielded_by(self.block)

    def verify_(self) -> None:
        if [axis.type for axis in self.axes] != [IndexType()] * len(self.extents):
            raise VerifyException(f"{self.name} needs one index argument for each extent")
        if not isinstance(self.block.last_op, YieldOp) or len(self.yielded) not in self.YIELDS:
            counts = " or ".join(map(str, self.YIELDS))
            raise VerifyException(f"{self.name} must end by yielding {counts} value(s)")
        self.verify_body()

    def verify_body(self) -> None:
        pass

    def print_axes(self, printer: Printer) -> None:
        def print_axis(axis: BlockArgument) -> None:
            printer.print_ssa_value(axis)
            printer.print_string(f" < {self.extents[axis.index]}")

        printer.print_string(" ")
        with printer.in_parens():
            printer.print_list(self.block.args, print_axis)

    def print_body(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_region(self.body, print_entry_block_args=False)


def yielded_by(block: Block) -> Sequence[SSAValue]:
    return () if block.last_op is None else block.last_op.operands


def parse_axes(parser: Parser) -> tuple[list[Parser.Argument], Shape]:
    def axis() -> tuple[Parser.Argument, Expr]:
        argument = parser.parse_argument(expect_type=False).resolve(IndexType())
        parser.parse_punctuation("<")
        return argument, parse_expr(parser)

    axes = parser.parse_comma_separated_list(parser.Delimiter.PAREN, axis)
    return [argument for argument, _ in axes], tuple(extent for _, extent in axes)


def parse_body(parser: Parser, axes: Sequence[Parser.Argument]) -> Block:
    block = parser.parse_region(axes).detach_block(0)
    if not yielded_by(block):
        parser.raise_error("the body must end by yielding a value")
    return block
