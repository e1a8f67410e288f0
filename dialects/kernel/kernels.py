"""The kernels, which are the ops of the graph on level 2. Each becomes one native function."""

from __future__ import annotations

from typing import Self, cast, get_args

from xdsl.dialects.builtin import StringAttr, i1, i64
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from .. import graph
from ..syntax import ExprsAttr, parse_expr, parse_text
from ..tensor import DType, TensorType, parse_dtype
from .allocation import Allocation, AllocationAttr
from .dots import DotOp
from .indexing import LoadOp
from .loops import LoopOp, YieldOp, parse_axes, parse_body
from .reductions import AttentionOp, ContractOp, ReduceOp
from .schedule import ScheduleAttr, ScheduleCall


class KernelOp(LoopOp):
    def print(self, printer: Printer) -> None:
        printer.enter_scope()  # so that each kernel's names start afresh
        if (mode := self.properties.get("mode")) is not None:
            printer.print_string(f" {cast(StringAttr, mode).data}")
        self.print_axes(printer)
        self.print_clauses(printer)
        self.print_body(printer)
        printer.exit_scope()

    def print_clauses(self, printer: Printer) -> None:
        """Prints what stands between the axes and the body."""

    @property
    def reductions(self) -> list[ReduceOp]:
        return [op for op in self.block.ops if isinstance(op, ReduceOp)]

    @property
    def product(self) -> ContractOp | DotOp | AttentionOp | None:
        products = (op for op in self.block.ops if isinstance(op, ContractOp | DotOp | AttentionOp))
        return next(products, None)

    @property
    def convolution(self) -> ContractOp | None:
        product = self.product
        return product if isinstance(product, ContractOp) and product.is_convolution else None

    def verify_(self) -> None:
        super().verify_()
        parent = self.parent_op()
        if not isinstance(parent, graph.FuncOp | graph.ControlOp | None):
            if parent.name != "kernel.bands" or not isinstance(self, MapOp):
                raise VerifyException(f"{self.name} does not belong in {parent.name}")
        if self.product and sum(isinstance(op, LoopOp) for op in self.block.ops) > 1:
            raise VerifyException("a product cannot share its kernel with another reduction")

    def loads(self) -> list[LoadOp]:
        return [op for op in self.walk() if isinstance(op, LoadOp)]

    def inputs(self) -> list[SSAValue]:
        sources = dict.fromkeys(load.source for load in self.loads())
        return [source for source in sources if source.owner.parent is not self.block]


def require_mode(mode: StringAttr, modes: object) -> None:
    if mode.data not in get_args(modes):
        raise VerifyException(f"{mode.data} is none of {', '.join(get_args(modes))}")


class TensorOp(KernelOp):
    """A kernel that computes a tensor.

    After select-schedules, `schedule` says how it becomes loops. After plan-memory, `allocation`
    says where it is stored.
    """

    result = result_def(TensorType)
    allocation = opt_prop_def(AllocationAttr)
    schedule = opt_prop_def(ScheduleAttr)
    traits = traits_def(Pure())

    def print_clauses(self, printer: Printer) -> None:
        printer.print_string(f" -> {self.result.type.dtype.name}")
        self.print_decisions(printer)

    def print_decisions(self, printer: Printer) -> None:
        if self.allocation is not None:
            printer.print_string(f" in {self.allocation.data}")
        if self.schedule is not None:
            with printer.indented(2):
                printer.print_string("\nschedule ")
            self.schedule.data.print(printer)

    def verify_(self) -> None:
        super().verify_()
        if self.result.type.dtype is DType.u4:
            raise VerifyException("only a weight has the dtype u4")
        if self.result.type.dtype.is_quantised:
            readers = {(x.operation.name, x.operation.parent_op().name) for x in self.result.uses}  # pyright: ignore[reportOptionalMemberAccess]
            allowed = {(LoadOp.name, DotOp.name), (YieldOp.name, "kernel.bands")}
            if self.name not in ("kernel.map", "kernel.bands") or readers - allowed:
                raise VerifyException("a quantised tensor is a map that only kernel.dot reads")

    def verify_body(self) -> None:
        type = self.result.type
        if type.shape != self.extents or type.dtype.scalar != self.yielded[0].type:
            raise VerifyException(f"the axes and the yielded value do not make a {type.text}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        properties = cls.parse_mode(parser)
        axes, extents = parse_axes(parser)
        properties |= cls.parse_clauses(parser)
        parser.parse_punctuation("->")
        type = TensorType.of(parse_dtype(parser), extents)
        properties |= cls.parse_decisions(parser)
        return cls.over(extents, parse_body(parser, axes), [type], **properties)

    @staticmethod
    def parse_mode(parser: Parser) -> dict[str, Attribute]:
        mode = parser.parse_optional_identifier()
        return {} if mode is None else {"mode": StringAttr(mode)}

    @staticmethod
    def parse_clauses(parser: Parser) -> dict[str, Attribute]:
        return {}

    @staticmethod
    def parse_decisions(parser: Parser) -> dict[str, Attribute]:
        decisions: dict[str, Attribute] = {}
        if parser.parse_optional_keyword("in"):
            decisions["allocation"] = AllocationAttr(Allocation.parse(parser))
        if parser.parse_optional_keyword("schedule"):
            decisions["schedule"] = ScheduleAttr(ScheduleCall.parse(parser))
        return decisions


@irdl_op_definition
class MapOp(TensorOp):
    """The tensor whose element at the axes is what the body yields."""

    name = "kernel.map"

    @property
    def only_load(self) -> LoadOp | None:
        """The load that is the whole body, as in a view."""
        load = self.block.first_op
        return load if isinstance(load, LoadOp) and load.result is self.yielded[0] else None


@irdl_op_definition
class CheckOp(KernelOp):
    """Ends the call with an error unless all that the body yields is true, or is within bounds."""

    name = "kernel.check"

    bounds = opt_prop_def(ExprsAttr)
    message = prop_def(StringAttr)

    def verify_body(self) -> None:
        found = self.yielded[0].type, self.bounds and len(self.bounds.data)
        if found not in ((i1, None), (i64, 2)):
            raise VerifyException("a check holds a bool, or an i64 between two bounds")

    def print_clauses(self, printer: Printer) -> None:
        if self.bounds is not None:
            printer.print_string(" within [{}, {})".format(*self.bounds.data))
        printer.print_string(" for ")
        printer.print_string_literal(self.message.data)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        axes, extents = parse_axes(parser)
        properties: dict[str, Attribute] = {}
        if parser.parse_optional_keyword("within"):
            with parser.delimited("[", ")"):
                lowest = parse_expr(parser)
                parser.parse_punctuation(",")
                properties["bounds"] = ExprsAttr((lowest, parse_expr(parser)))
        parser.parse_keyword("for")
        properties["message"] = StringAttr(parse_text(parser))
        return cls.over(extents, parse_body(parser, axes), [], **properties)


def kernel_of(op: Operation) -> KernelOp | None:
    """The outermost kernel that `op` is inside, or None."""
    parent = op.parent_op()
    if not isinstance(parent, LoopOp):
        return None
    return kernel_of(parent) or (parent if isinstance(parent, KernelOp) else None)
