"""The frame around the `aten` and `kernel` levels: the function, its weights, sizes and writes.

graph.func @main(%x: f32[batch, 64]) sizes(batch in 1 to 256) {
  %fc.weight = graph.weight "fc.weight" : f32[10, 64]
  ...
  graph.return %y
}
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Block, Data, Dialect, Operation, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.traits import HasParent, IsTerminator, Pure, RecursiveMemoryEffect
from xdsl.utils.exceptions import VerifyException

from .index import Expr
from .syntax import ExprsAttr, parse_expr, parse_text, parse_value, parse_values
from .tensor import DType, TensorType, parse_tensor_type, parse_tensor_types, type_of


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

    @property
    def states(self) -> list[StateOp]:
        return [op for op in self.block.ops if isinstance(op, StateOp)]

    @property
    def writes(self) -> list[WriteOp]:
        return [op for op in self.block.ops if isinstance(op, WriteOp)]

    def verify_(self) -> None:
        if not isinstance(self.block.last_op, ReturnOp):
            raise VerifyException("the body must end in graph.return")
        if any(size.least < 1 for size in self.sizes.data):
            raise VerifyException("a dynamic size starts at 1 or more")
        declared = {size.name for size in self.sizes.data}
        results = (result for op in ops_in(self.block) for result in op.results)
        for value in (*self.block.args, *results):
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


class StoredOp(IRDLOperation):
    """A tensor whose numbers stay out of the IR, in a table under `key`."""

    key = prop_def(StringAttr)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    def __init__(self, key: str, type: TensorType) -> None:
        super().__init__(result_types=[type], properties={"key": StringAttr(key)})

    def verify_(self) -> None:
        if any(extent.constant is None for extent in self.result.type.shape):
            raise VerifyException(f"{self.name} needs a static shape")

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
class WeightOp(StoredOp):
    """A constant."""

    name = "graph.weight"


@irdl_op_definition
class StateOp(StoredOp):
    """A buffer that the model writes. It keeps its value between calls; the table has the first."""

    name = "graph.state"

    traits = traits_def(HasParent(FuncOp))


@irdl_op_definition
class WriteOp(IRDLOperation):
    """Overwrites an input or a state. Writes come last, and none may read what was overwritten."""

    name = "graph.write"

    value = operand_def(TensorType)
    target = operand_def(TensorType)
    traits = traits_def(HasParent(FuncOp))

    def __init__(self, value: SSAValue, target: SSAValue) -> None:
        super().__init__(operands=[value, target])

    def verify_(self) -> None:
        if not isinstance(self.target.owner, Block | StateOp):
            raise VerifyException("only an input or a state can be written")
        if self.value.type != self.target.type:
            raise VerifyException("a write cannot change a shape or a dtype")
        if not isinstance(self.next_op, WriteOp | ReturnOp):
            raise VerifyException("writes come just before graph.return")
        from . import aliases  # which is written in terms of this file's ops

        if len(aliases.overwrites(self.target)) > 1:
            raise VerifyException("a tensor is written at most once")
        if aliases.is_read_from(self, self.target):
            raise VerifyException("memory is read after it was written; read a clone of it")

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_list(self.operands, printer.print_ssa_value, " to ")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        value = parse_value(parser)
        parser.parse_keyword("to")
        return cls(value, parse_value(parser))


@irdl_op_definition
class IfOp(IRDLOperation):
    """Runs one of two branches, by a tensor of one bool, and gives what that branch yields."""

    name = "graph.if"

    condition = operand_def(TensorType)
    outputs = var_result_def(TensorType)
    if_true = region_def("single_block")
    if_false = region_def("single_block")
    traits = traits_def(RecursiveMemoryEffect())

    def __init__(
        self, condition: SSAValue, branches: Sequence[Block], types: Sequence[TensorType]
    ) -> None:
        regions = [Region(branch) for branch in branches]
        super().__init__(operands=[condition], result_types=[types], regions=regions)

    @property
    def yields(self) -> list[YieldOp]:
        ends = (region.block.last_op for region in self.regions)
        return [end for end in ends if isinstance(end, YieldOp)]

    def verify_(self) -> None:
        condition = type_of(self.condition)
        if condition.dtype is not DType.bool or condition.elements != 1:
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
class ReturnOp(EndOp):
    name = "graph.return"

    traits = traits_def(HasParent(FuncOp))


@irdl_op_definition
class YieldOp(EndOp):
    name = "graph.yield"

    traits = traits_def(HasParent(IfOp), Pure())


def ops_in(block: Block) -> Iterator[Operation]:
    """The ops of the graph in order, with those in branches and without those inside kernels."""
    for op in block.ops:
        yield op
        if isinstance(op, IfOp):
            for region in op.regions:
                yield from ops_in(region.block)


Graph = Dialect(
    "graph",
    [FuncOp, WeightOp, StateOp, WriteOp, IfOp, RequireOp, ReturnOp, YieldOp],
    [TensorType, SizesAttr, ExprsAttr],
)
