"""Level 2: each tensor is a formula for one of its elements.

    %y = kernel.map (%i < batch, %j < 10) -> f32 {
      %dot = kernel.contract (%k < 64) {
        %a = kernel.load %x[%i, %k]
        %w = kernel.load %weight[%j, %k]
        kernel.yield %a, %w
      }
      %b = kernel.load %bias[%j]
      %sum = arith.addf %dot, %b : f32
      kernel.yield %sum
    }

A view is a map that only loads. Fusion, of every kind, replaces a load by the formula behind it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal, Self, TypeAlias, get_args

from xdsl.dialects.builtin import AnyFloat, IndexType, IntegerType, StringAttr, UnitAttr, i64
from xdsl.ir import Attribute, Block, BlockArgument, Dialect, Operation, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import HasParent, IsTerminator, Pure
from xdsl.utils.exceptions import VerifyException

from . import graph
from .home import Home, HomeAttr
from .index import Expr, Shape, Var
from .syntax import (
    AxisReader,
    ExprsAttr,
    format_shape,
    parse_expr,
    parse_text,
    parse_value,
    parse_values,
    slot,
    with_value_names,
)
from .tensor import TensorType, parse_dtype, type_of

Combiner: TypeAlias = Literal["sum", "prod", "max", "min"]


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

    YIELDS: ClassVar[int] = 1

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
        return _yielded(self.block)

    def verify_(self) -> None:
        if [axis.type for axis in self.axes] != [IndexType()] * len(self.extents):
            raise VerifyException(f"{self.name} needs one index argument for each extent")
        if not isinstance(self.block.last_op, YieldOp) or len(self.yielded) != self.YIELDS:
            raise VerifyException(f"{self.name} must end by yielding {self.YIELDS} value(s)")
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


def _yielded(block: Block) -> Sequence[SSAValue]:
    return () if block.last_op is None else block.last_op.operands


def _parse_axes(parser: Parser) -> tuple[list[Parser.Argument], Shape]:
    def axis() -> tuple[Parser.Argument, Expr]:
        argument = parser.parse_argument(expect_type=False).resolve(IndexType())
        parser.parse_punctuation("<")
        return argument, parse_expr(parser)

    axes = parser.parse_comma_separated_list(parser.Delimiter.PAREN, axis)
    return [argument for argument, _ in axes], tuple(extent for _, extent in axes)


def _parse_body(parser: Parser, axes: Sequence[Parser.Argument]) -> Block:
    block = parser.parse_region(axes).detach_block(0)
    if not _yielded(block):
        parser.raise_error("the body must end by yielding a value")
    return block


class KernelOp(LoopOp):
    """An op of the graph. Each becomes one native function."""

    traits = traits_def(HasParent(graph.FuncOp))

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


@irdl_op_definition
class MapOp(KernelOp):
    """The tensor whose element at the axes is what the body yields."""

    name = "kernel.map"

    result = result_def(TensorType)
    home = opt_prop_def(HomeAttr)
    traits = traits_def(Pure())

    @property
    def product(self) -> ContractOp | AttendOp | None:
        return next((op for op in self.block.ops if isinstance(op, ContractOp | AttendOp)), None)

    @property
    def reductions(self) -> list[ReduceOp]:
        return [op for op in self.block.ops if isinstance(op, ReduceOp)]

    def verify_body(self) -> None:
        type = self.result.type
        if type.shape != self.extents or type.dtype.scalar != self.yielded[0].type:
            raise VerifyException(f"the axes and the yielded value do not make a {type.text}")
        if self.product and sum(isinstance(op, LoopOp) for op in self.block.ops) > 1:
            raise VerifyException("a product cannot share its kernel with another reduction")

    def print_clauses(self, printer: Printer) -> None:
        printer.print_string(f" -> {self.result.type.dtype.name}")
        if self.home is not None:
            printer.print_string(f" in {self.home.data}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        axes, extents = _parse_axes(parser)
        parser.parse_punctuation("->")
        type = TensorType.of(parse_dtype(parser), extents)
        home = {"home": HomeAttr(Home.parse(parser))} if parser.parse_optional_keyword("in") else {}
        return cls.over(extents, _parse_body(parser, axes), [type], **home)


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
        axes, extents = _parse_axes(parser)
        parser.parse_keyword("within")
        with parser.delimited("[", ")"):
            lowest = parse_expr(parser)
            parser.parse_punctuation(",")
            bounds = ExprsAttr((lowest, parse_expr(parser)))
        parser.parse_keyword("for")
        message = StringAttr(parse_text(parser))
        return cls.over(extents, _parse_body(parser, axes), [], bounds=bounds, message=message)


@irdl_op_definition
class ReduceOp(LoopOp):
    """The sum, product, maximum or minimum of what the body yields. Integers count as signed."""

    name = "kernel.reduce"

    combiner = prop_def(StringAttr)
    result = result_def(IntegerType | AnyFloat)
    traits = traits_def(Pure())

    def verify_body(self) -> None:
        if self.combiner.data not in get_args(Combiner):
            raise VerifyException(f"unknown reduction {self.combiner.data}")
        if self.result.type != self.yielded[0].type:
            raise VerifyException("a reduction has the type of what it yields")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.combiner.data}")
        self.print_axes(printer)
        self.print_body(printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        combiner = StringAttr(parser.parse_identifier())
        axes, extents = _parse_axes(parser)
        block = _parse_body(parser, axes)
        return cls.over(extents, block, [_yielded(block)[0].type], combiner=combiner)


class ProductOp(LoopOp):
    """A sum over one axis that is computed in register tiles, from two yielded factors."""

    YIELDS: ClassVar[int] = 2

    result = result_def(AnyFloat)
    traits = traits_def(Pure())

    def verify_body(self) -> None:
        if len(self.axes) != 1 or any(value.type != self.result.type for value in self.yielded):
            raise VerifyException(f"{self.name} has one axis, and yields values of its own type")
        if not isinstance(self.yielded[1].owner, LoadOp):
            raise VerifyException(f"the second value of {self.name} must be a plain load")

    @property
    def rhs(self) -> LoadOp:
        return _load_of(self.yielded[1])

    def print(self, printer: Printer) -> None:
        printer.print_string(" packed" if "packed" in self.properties else "")
        self.print_axes(printer)
        self.print_body(printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        packed = {"packed": UnitAttr()} if parser.parse_optional_keyword("packed") else {}
        axes, extents = _parse_axes(parser)
        block = _parse_body(parser, axes)
        return cls.over(extents, block, [_yielded(block)[0].type], **packed)


@irdl_op_definition
class ContractOp(ProductOp):
    """The sum of `lhs * rhs`, two loads.

    When `packed`, the rhs tensor has the shape [batch, panel, depth, width]: its columns are cut
    into panels of equal width, and the last panel is padded.
    """

    name = "kernel.contract"

    packed = opt_prop_def(UnitAttr)
    traits = traits_def(Pure())

    @property
    def lhs(self) -> LoadOp:
        return _load_of(self.yielded[0])

    def verify_body(self) -> None:
        super().verify_body()
        if not isinstance(self.yielded[0].owner, LoadOp):
            raise VerifyException("the first value of kernel.contract must be a plain load")
        if not isinstance(self.parent_op(), MapOp | AttendOp):
            raise VerifyException("kernel.contract belongs in kernel.map or kernel.attend")
        if self.packed and self.rhs.source_type.rank != 4:
            raise VerifyException("a packed operand has rank 4")


@irdl_op_definition
class AttendOp(ProductOp):
    """The sum of `softmax(score) * value`, or 0 where every score is -inf.

    The score is any formula around one `kernel.contract`, of a query and a key.
    """

    name = "kernel.attend"

    traits = traits_def(HasParent(MapOp))

    @property
    def similarity(self) -> ContractOp:
        return next(op for op in self.block.ops if isinstance(op, ContractOp))

    def verify_body(self) -> None:
        super().verify_body()
        if [type(op) for op in self.block.ops if op.regions] != [ContractOp]:
            raise VerifyException("a score holds one kernel.contract and no other reduction")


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
        """The expressions, given what each axis stands for."""
        slots = {slot(n): axes[operand] for n, operand in enumerate(self.axis_operands)}
        return tuple(expr.substitute(slots) for expr in self.exprs.data)

    def printed_index(self, printer: Printer) -> list[Expr]:
        return [with_value_names(printer, expr, self.axis_operands) for expr in self.exprs.data]


@irdl_op_definition
class LoadOp(IndexingOp):
    """One element of a tensor. The index is in bounds by construction."""

    name = "kernel.load"

    source = operand_def(TensorType)
    axes = var_operand_def(IndexType)
    result = result_def(IntegerType | AnyFloat)

    @property
    def source_type(self) -> TensorType:
        return type_of(self.source)

    @staticmethod
    def of(source: SSAValue, index: Sequence[Expr], values: Mapping[Var, SSAValue]) -> LoadOp:
        return LoadOp.at(index, values, type_of(source).dtype.scalar, source)

    def verify_(self) -> None:
        type = self.source_type
        if len(self.exprs.data) != type.rank or self.result.type != type.dtype.scalar:
            raise VerifyException(f"the index or the result does not fit {type.text}")

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_ssa_value(self.source)
        printer.print_string(format_shape(self.printed_index(printer)))

    @classmethod
    def parse(cls, parser: Parser) -> LoadOp:
        source, reader = parse_value(parser), AxisReader(parser)
        if not isinstance(source.type, TensorType):
            parser.raise_error("kernel.load reads a tensor")
        index = parser.parse_comma_separated_list(parser.Delimiter.SQUARE, reader.expr)
        return LoadOp.of(source, index, reader.values)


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


def _load_of(factor: SSAValue) -> LoadOp:
    assert isinstance(factor.owner, LoadOp)
    return factor.owner


def kernel_of(op: Operation) -> KernelOp | None:
    """The kernel that `op` is inside."""
    parent = op.parent_op()
    return parent if parent is None or isinstance(parent, KernelOp) else kernel_of(parent)


Kernel = Dialect(
    "kernel",
    [MapOp, CheckOp, ReduceOp, ContractOp, AttendOp, LoadOp, IndexOp, PositionOp, YieldOp],
    [HomeAttr],
)
