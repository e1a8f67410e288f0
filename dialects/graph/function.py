"""The function, with its weights, its states and its writes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import HasParent, Pure
from xdsl.utils.exceptions import VerifyException

from ..index import Expr, Var
from ..syntax import ExprsAttr, parse_expr, parse_text, parse_value
from ..tensor import TensorType, parse_tensor_type, type_of
from .control import EndOp, RepeatOp, ops_in
from .sizes import SizeOp, SizeRange, SizesAttr
from .views import views


@irdl_op_definition
class FuncOp(IRDLOperation):
    """The model's function. After memory planning, `arena` has the bytes known before a call."""

    name = "graph.func"

    body = region_def("single_block")
    sizes = prop_def(SizesAttr)
    arena = opt_prop_def(ExprsAttr)

    def __init__(self, block: Block, sizes: Sequence[SizeRange]) -> None:
        super().__init__(regions=[Region(block)], properties={"sizes": SizesAttr(tuple(sizes))})

    @staticmethod
    def of(module: ModuleOp) -> FuncOp:
        if not isinstance(function := module.ops.first, FuncOp):
            raise VerifyException("there is no graph.func at this level")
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

    @property
    def data_sizes(self) -> list[str]:
        return [op.size_name.data for op in ops_in(self.block) if isinstance(op, SizeOp)]

    @property
    def bounds(self) -> dict[Var, Expr]:
        """The greatest value of each data-dependent size that has one."""
        sizes = (op for op in ops_in(self.block) if isinstance(op, SizeOp))
        return {Var(op.size_name.data, True): op.most for op in sizes if op.most is not None}

    def verify_(self) -> None:
        if not isinstance(self.block.last_op, ReturnOp):
            raise VerifyException("the body must end in graph.return")
        if any(size.least < 1 and size.most != 0 for size in self.sizes.data):
            raise VerifyException("a dynamic size starts at 1 or more, unless it is always 0")
        declared: dict[str, Operation] = {size.name: self for size in self.sizes.data}
        for op in (self, *ops_in(self.block)):
            if isinstance(op, SizeOp | RepeatOp):
                earlier = declared.get(op.size_name.data)
                if earlier is not None and not _may_declare_again(earlier, op):
                    raise VerifyException(f"the size {op.size_name.data} is declared twice")
                declared[op.size_name.data] = op
            for type in self.block.arg_types if op is self else op.result_types:
                if not isinstance(type, TensorType):
                    raise VerifyException(f"{type} is not a tensor type")
                for name in (v.name for extent in type.shape for v in extent.variables):
                    if name not in declared:
                        raise VerifyException(f"{type.text} uses the undeclared size {name}")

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


def _may_declare_again(earlier: Operation, op: Operation) -> bool:
    """The sizes of a loop end with it, so a later loop may have the same ones."""
    loop = earlier if isinstance(earlier, RepeatOp) else earlier.parent_op()
    is_alike = type(op) is type(earlier) and op.properties == earlier.properties
    return is_alike and isinstance(loop, RepeatOp) and not loop.is_ancestor(op)


class StoredOp(IRDLOperation):
    """A tensor whose data is kept outside the IR, in the weight table under `key`."""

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
    """A constant tensor."""

    name = "graph.weight"


@irdl_op_definition
class StateOp(StoredOp):
    """A buffer that the model writes, kept between calls. Its initial value is under `key`."""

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
        if sum(isinstance(x.operation, WriteOp) and x.index == 1 for x in self.target.uses) > 1:
            raise VerifyException("a tensor is written at most once")
        if any(map(self._is_read_from_here_on, views(self.target))):
            raise VerifyException("memory is read after it was written; read a clone of it")

    def _is_read_from_here_on(self, tensor: SSAValue) -> bool:
        reads = (x for x in tensor.uses if x.index == 0 or not isinstance(x.operation, WriteOp))
        ends = (x.operation for x in reads if isinstance(x.operation, WriteOp | ReturnOp))
        return any(op is self or self.is_before_in_block(op) for op in ends)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_list(self.operands, printer.print_ssa_value, " to ")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        value = parse_value(parser)
        parser.parse_keyword("to")
        return cls(value, parse_value(parser))


@irdl_op_definition
class ReturnOp(EndOp):
    name = "graph.return"

    traits = traits_def(HasParent(FuncOp))
