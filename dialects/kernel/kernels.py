"""The ops of the graph at this level. Each becomes one native function."""

from __future__ import annotations

from typing import ClassVar, Self

from xdsl.dialects.builtin import StringAttr, UnitAttr, i64
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import HasParent, Pure
from xdsl.utils.exceptions import VerifyException

from .. import graph
from ..home import Home, HomeAttr
from ..index import Shape
from ..syntax import (
    ExprsAttr,
    parse_expr,
    parse_text,
    parse_value,
)
from ..tensor import TensorType, parse_dtype
from .indexing import LoadOp
from .loops import LoopOp, parse_axes, parse_body
from .reductions import AttendOp, ContractOp, ReduceOp


class KernelOp(LoopOp):
    traits = traits_def(HasParent(graph.FuncOp, graph.IfOp))

    def print(self, printer: Printer) -> None:
        printer.enter_scope()  # so that each kernel's names start afresh
        self.print_axes(printer)
        self.print_clauses(printer)
        self.print_body(printer)
        printer.exit_scope()

    def print_clauses(self, printer: Printer) -> None:
        """What stands between the axes and the body."""

    def loads(self) -> list[LoadOp]:
        return [op for op in self.walk() if isinstance(op, LoadOp)]

    def inputs(self) -> list[SSAValue]:
        return list(dict.fromkeys(load.source for load in self.loads()))


class TensorOp(KernelOp):
    """A kernel that computes a tensor. After memory planning, `home` says where it is kept."""

    result = result_def(TensorType)
    home = opt_prop_def(HomeAttr)
    traits = traits_def(Pure())

    def print_clauses(self, printer: Printer) -> None:
        printer.print_string(f" -> {self.result.type.dtype.name}")
        self.print_home(printer)

    def print_home(self, printer: Printer) -> None:
        if self.home is not None:
            printer.print_string(f" in {self.home.data}")

    def verify_body(self) -> None:
        type = self.result.type
        if type.shape != self.extents or type.dtype.scalar != self.yielded[0].type:
            raise VerifyException(f"the axes and the yielded value do not make a {type.text}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        axes, extents = parse_axes(parser)
        parser.parse_punctuation("->")
        type, home = TensorType.of(parse_dtype(parser), extents), _parse_home(parser)
        return cls.over(extents, parse_body(parser, axes), [type], **home)


def _parse_home(parser: Parser) -> dict[str, Attribute]:
    return {"home": HomeAttr(Home.parse(parser))} if parser.parse_optional_keyword("in") else {}


@irdl_op_definition
class MapOp(TensorOp):
    """The tensor whose element at the axes is what the body yields."""

    name = "kernel.map"

    @property
    def product(self) -> ContractOp | AttendOp | None:
        return next((op for op in self.block.ops if isinstance(op, ContractOp | AttendOp)), None)

    @property
    def reductions(self) -> list[ReduceOp]:
        return [op for op in self.block.ops if isinstance(op, ReduceOp)]

    def verify_body(self) -> None:
        super().verify_body()
        if self.product and sum(isinstance(op, LoopOp) for op in self.block.ops) > 1:
            raise VerifyException("a product cannot share its kernel with another reduction")


@irdl_op_definition
class ScanOp(TensorOp):
    """The running sums, along the last axis, of what the body yields."""

    name = "kernel.scan"

    def verify_body(self) -> None:
        super().verify_body()
        if not self.axes:
            raise VerifyException("a scan needs an axis")


@irdl_op_definition
class ScatterOp(TensorOp):
    """`base` with some elements replaced, or with `accumulate`, added to, in the order of the axes.

    The body yields a row-major position in `base`, in bounds by construction, and a value.
    """

    name = "kernel.scatter"
    YIELDS: ClassVar[int] = 2

    base = operand_def(TensorType)
    accumulate = opt_prop_def(UnitAttr)

    @classmethod
    def into(cls, base: SSAValue, extents: Shape, block: Block, accumulate: bool) -> Self:
        op = cls.over(extents, block, [base.type])
        op.operands, op.accumulate = [base], UnitAttr() if accumulate else None
        return op

    def verify_body(self) -> None:
        yields = [value.type for value in self.yielded]
        if self.result.type != self.base.type or yields != [i64, self.result.type.dtype.scalar]:
            raise VerifyException("a scatter yields an i64 and an element of its base")

    def print_clauses(self, printer: Printer) -> None:
        printer.print_string(" added to " if self.accumulate else " over ")
        printer.print_ssa_value(self.base)
        self.print_home(printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        axes, extents = parse_axes(parser)
        accumulate = parser.parse_keyword_in(["added", "over"]) == "added"
        if accumulate:
            parser.parse_keyword("to")
        base, home = parse_value(parser), _parse_home(parser)
        op = cls.into(base, extents, parse_body(parser, axes), accumulate)
        op.properties.update(home)
        return op


@irdl_op_definition
class CheckOp(KernelOp):
    """Ends the call with an error unless `lowest <= value < limit` for all that the body yields."""

    name = "kernel.check"

    bounds = prop_def(ExprsAttr)
    message = prop_def(StringAttr)

    def verify_body(self) -> None:
        if len(self.bounds.data) != 2 or self.yielded[0].type != i64:
            raise VerifyException("a check holds an i64 between two bounds")

    def print_clauses(self, printer: Printer) -> None:
        lowest, limit = self.bounds.data
        printer.print_string(f" within [{lowest}, {limit}) for ")
        printer.print_string_literal(self.message.data)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        axes, extents = parse_axes(parser)
        parser.parse_keyword("within")
        with parser.delimited("[", ")"):
            lowest = parse_expr(parser)
            parser.parse_punctuation(",")
            bounds = ExprsAttr((lowest, parse_expr(parser)))
        parser.parse_keyword("for")
        message = StringAttr(parse_text(parser))
        return cls.over(extents, parse_body(parser, axes), [], bounds=bounds, message=message)


def kernel_of(op: Operation) -> KernelOp | None:
    """The kernel that `op` is inside."""
    parent = op.parent_op()
    return parent if parent is None or isinstance(parent, KernelOp) else kernel_of(parent)
