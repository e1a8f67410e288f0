"""The scan, scatter and sort kernels, whose elements cannot be computed independently."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Literal, Self, TypeAlias

from xdsl.dialects.builtin import IntAttr, IntegerType, StringAttr, i64
from xdsl.ir import Attribute, Block, SSAValue
from xdsl.irdl import irdl_op_definition, opt_operand_def, opt_prop_def, prop_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from ..index import Shape
from ..syntax import ExprsAttr, parse_expr, parse_value
from ..tensor import DType, TensorType, parse_tensor_type
from .indexing import IndexOp, PositionOp
from .kernels import TensorOp, require_mode
from .loops import parse_axes, parse_body
from .reductions import Combiner

ScanMode: TypeAlias = Literal[Combiner, "logsumexp"]
ScatterMode: TypeAlias = Literal[Combiner, "set", "distinct"]
SortMode: TypeAlias = Literal[
    "stable", "stable_if_long", "unstable", "unordered", "nth", "stable_nth"
]


@irdl_op_definition
class ScanOp(TensorOp):
    """The running sums, or other reductions, of what the body yields.

    They run `along` an axis, by default the last. Those of float32 are kept in float64.
    """

    name = "kernel.scan"

    mode = prop_def(StringAttr)
    along = opt_prop_def(IntAttr)

    @property
    def dimension(self) -> int:
        return len(self.axes) - 1 if self.along is None else self.along.data

    def verify_body(self) -> None:
        super().verify_body()
        require_mode(self.mode, ScanMode)
        if not 0 <= self.dimension < len(self.axes):
            raise VerifyException("a scan needs an axis")

    def print_clauses(self, printer: Printer) -> None:
        if self.along is not None:
            printer.print_string(f" along {self.along.data}")
        super().print_clauses(printer)

    @staticmethod
    def parse_clauses(parser: Parser) -> dict[str, Attribute]:
        is_given = parser.parse_optional_keyword("along")
        return {"along": IntAttr(parser.parse_integer())} if is_given else {}


@irdl_op_definition
class ScatterOp(TensorOp):
    """`base` with some elements set, or combined with a value, in the order of the axes.

    The body yields a row-major position in `base`, in bounds by construction, and a value. With
    `distinct`, the positions follow from the axes and none comes twice, so any order will do.
    Over an `empty` base, the other elements are undefined until later scatters set them.
    """

    name = "kernel.scatter"
    YIELDS: ClassVar[Sequence[int]] = (2,)

    base = opt_operand_def(TensorType)
    mode = prop_def(StringAttr)

    @classmethod
    def into(
        cls, base: SSAValue | TensorType, extents: Shape, block: Block, **properties: Attribute
    ) -> Self:
        """Creates a scatter into `base`. A type in its place stands for an empty base."""
        if isinstance(base, TensorType):
            return cls.over(extents, block, [base], **properties)
        op = cls.over(extents, block, [base.type], **properties)
        op.operands = [base]
        return op

    def verify_body(self) -> None:
        require_mode(self.mode, ScatterMode)
        yields = [value.type for value in self.yielded]
        type = self.result.type
        if (self.base and self.base.type != type) or yields != [i64, type.dtype.scalar]:
            raise VerifyException("a scatter yields an i64 and an element of its base")
        if self.mode.data == "distinct":
            position = self.yielded[0].owner
            if not isinstance(position, IndexOp) or any(
                isinstance(axis.owner, PositionOp) for axis in position.axes
            ):
                raise VerifyException("distinct positions are a kernel.index of the axes")
        elif self.product or self.base is None:
            raise VerifyException("only a distinct scatter may hold a product, or start empty")

    def print_clauses(self, printer: Printer) -> None:
        printer.print_string(" over ")
        if self.base is None:
            printer.print_string(f"empty {self.result.type.text}")
        else:
            printer.print_ssa_value(self.base)
        self.print_decisions(printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        mode = cls.parse_mode(parser)
        axes, extents = parse_axes(parser)
        parser.parse_keyword("over")
        is_empty = parser.parse_optional_keyword("empty")
        base = parse_tensor_type(parser) if is_empty else parse_value(parser)
        decisions = cls.parse_decisions(parser)
        return cls.into(base, extents, parse_body(parser, axes), **mode, **decisions)


@irdl_op_definition
class SortOp(TensorOp):
    """An argsort along the last axis, in ascending order of the integers that the body yields.

    The mode says which of PyTorch's sorts it breaks ties like. With `first`, only so many positions
    count. If `unordered` they may be in any order, and in the `nth` modes only the last counts.
    """

    name = "kernel.sort"

    mode = prop_def(StringAttr)
    first = opt_prop_def(ExprsAttr)

    def verify_body(self) -> None:
        require_mode(self.mode, SortMode)
        is_integer = isinstance(self.yielded[0].type, IntegerType)
        if (
            not self.axes
            or not is_integer
            or self.result.type != TensorType.of(DType.i64, self.extents)
        ):
            raise VerifyException("a sort needs an axis, yields integers and gives i64")

    def print_clauses(self, printer: Printer) -> None:
        if self.first is not None:
            printer.print_string(f" first {self.first.data[0]}")
        super().print_clauses(printer)

    @staticmethod
    def parse_clauses(parser: Parser) -> dict[str, Attribute]:
        is_partial = parser.parse_optional_keyword("first")
        return {"first": ExprsAttr((parse_expr(parser),))} if is_partial else {}
