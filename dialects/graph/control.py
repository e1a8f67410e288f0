"""Branches and loops over whole tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Self

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Block, BlockArgument, Operation, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import HasParent, IsTerminator, Pure, RecursiveMemoryEffect
from xdsl.utils.exceptions import VerifyException

from ..index import Expr, Index
from ..syntax import ExprsAttr, parse_expr, parse_size_name, parse_value, parse_values
from ..tensor import DType, TensorType, parse_tensor_types, type_of


class ControlOp(IRDLOperation):
    """An op whose regions hold parts of the graph."""

    outputs = var_result_def(TensorType)
    traits = traits_def(RecursiveMemoryEffect())

    @property
    def yields(self) -> list[YieldOp]:
        ends = (region.block.last_op for region in self.regions)
        return [end for end in ends if isinstance(end, YieldOp)]


@irdl_op_definition
class IfOp(ControlOp):
    """Runs one of two branches, by a tensor of one bool, and gives what that branch yields."""

    name = "graph.if"

    condition = operand_def(TensorType)
    if_true = region_def("single_block")
    if_false = region_def("single_block")

    def __init__(
        self, condition: SSAValue, branches: Sequence[Block], types: Sequence[TensorType]
    ) -> None:
        regions = [Region(branch) for branch in branches]
        super().__init__(operands=[condition], result_types=[types], regions=regions)

    def verify_(self) -> None:
        if not type_of(self.condition).is_single(DType.bool):
            raise VerifyException("the condition must be a single bool")
        if [end.values.types for end in self.yields] != [self.outputs.types] * 2:
            raise VerifyException("each branch must end by yielding the types of the results")

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_ssa_value(self.condition)
        printer.print_string(f" : {', '.join(output.type.text for output in self.outputs)} ")
        printer.print_list(self.regions, printer.print_region, " else ")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        condition = parse_value(parser)
        parser.parse_punctuation(":")
        types = parse_tensor_types(parser)
        if_true = parser.parse_region().detach_block(0)
        parser.parse_keyword("else")
        return cls(condition, [if_true, parser.parse_region().detach_block(0)], types)


@irdl_op_definition
class RepeatOp(ControlOp):
    """A loop. Each iteration takes what the previous one yielded, and the last gives the results.

        %last = graph.repeat ?t < seq (%h = %first) { ... graph.yield %next }

    The size `?t` counts the iterations. In a `while` loop, the first value is the condition.
    """

    name = "graph.repeat"

    initial = var_operand_def(TensorType)
    body = region_def("single_block")
    size_name = prop_def(StringAttr)
    bound = opt_prop_def(ExprsAttr)

    def __init__(
        self, counter: str, rounds: Index | None, initial: Sequence[SSAValue], body: Block
    ) -> None:
        bound = None if rounds is None else ExprsAttr((Expr.of(rounds),))
        super().__init__(
            operands=[initial],
            result_types=[[value.type for value in initial]],
            regions=[Region(body)],
            properties={"size_name": StringAttr(counter), "bound": bound},
        )

    @property
    def carried(self) -> tuple[BlockArgument, ...]:
        return self.body.block.args

    def verify_(self) -> None:
        types = [self.body.block.arg_types, *(end.values.types for end in self.yields)]
        if types != [self.initial.types] * 2:
            raise VerifyException("the body must take and yield the types of the first values")
        if self.bound is None and not any(
            type_of(x).is_single(DType.bool) for x in self.initial[:1]
        ):
            raise VerifyException("without a bound, the first value must be a single bool")

    def print(self, printer: Printer) -> None:
        bound = "while" if self.bound is None else f"< {self.bound.data[0]}"
        printer.print_string(f" {self.size_name.data} {bound} ")
        with printer.in_parens():
            printer.print_list(
                zip(self.carried, self.initial, strict=True),
                lambda pair: printer.print_list(pair, printer.print_ssa_value, " = "),
            )
        printer.print_string(" ")
        printer.print_region(self.body, print_entry_block_args=False)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        initial: list[SSAValue] = []

        def parse_carried() -> Parser.Argument:
            argument = parser.parse_argument(expect_type=False)
            parser.parse_punctuation("=")
            initial.append(parse_value(parser))
            return argument.resolve(initial[-1].type)

        counter, rounds = parse_size_name(parser), None
        if not parser.parse_optional_keyword("while"):
            parser.parse_punctuation("<")
            rounds = parse_expr(parser)
        carried = parser.parse_comma_separated_list(parser.Delimiter.PAREN, parse_carried)
        return cls(counter, rounds, initial, parser.parse_region(carried).detach_block(0))


class EndOp(IRDLOperation):
    values = var_operand_def(TensorType)
    traits = traits_def(IsTerminator())

    def __init__(self, values: Sequence[SSAValue]) -> None:
        super().__init__(operands=[values])

    def print(self, printer: Printer) -> None:
        printer.print_string(" " if self.values else "")
        printer.print_list(self.values, printer.print_ssa_value)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls(parse_values(parser))


@irdl_op_definition
class YieldOp(EndOp):
    name = "graph.yield"

    traits = traits_def(HasParent(IfOp, RepeatOp), Pure())


def ops_in(block: Block) -> Iterator[Operation]:
    """The ops of the graph in order, with those in regions and without those inside kernels."""
    for op in block.ops:
        yield op
        if isinstance(op, ControlOp):
            for region in op.regions:
                yield from ops_in(region.block)
