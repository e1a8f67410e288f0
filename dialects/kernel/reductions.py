"""The reductions and products: ops that loop inside a kernel's body, and give one number."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Literal, Self, TypeAlias, get_args

from xdsl.dialects.builtin import (
    AnyFloat,
    IndexType,
    IntegerAttr,
    IntegerType,
    StringAttr,
    UnitAttr,
    f32,
    i64,
)
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from ..syntax import parse_value, parse_values
from .indexing import LoadOp
from .loops import LoopOp, parse_axes, parse_body, yielded_by

Combiner: TypeAlias = Literal["sum", "prod", "max", "min"]


@irdl_op_definition
class ReduceOp(LoopOp):
    """The sum, product, maximum or minimum of what the body yields. Integers count as signed.

    With `first %n`, it is segmented: only so many points of its one axis count. Floats are then
    summed in their own dtype, as a scatter sums them.
    """

    name = "kernel.reduce"

    first = opt_operand_def(i64)
    combiner = prop_def(StringAttr)
    result = result_def(IntegerType | AnyFloat)
    traits = traits_def(Pure())

    def verify_body(self) -> None:
        if self.combiner.data not in get_args(Combiner):
            raise VerifyException(f"unknown reduction {self.combiner.data}")
        if self.result.type != self.yielded[0].type:
            raise VerifyException("a reduction has the type of what it yields")
        if self.first is not None and len(self.axes) != 1:
            raise VerifyException("a segmented reduction has one axis")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.combiner.data}")
        self.print_axes(printer)
        if self.first is not None:
            printer.print_string(" first ")
            printer.print_ssa_value(self.first)
        self.print_body(printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        combiner = StringAttr(parser.parse_identifier())
        axes, extents = parse_axes(parser)
        first = [parse_value(parser)] if parser.parse_optional_keyword("first") else []
        block = parse_body(parser, axes)
        op = cls.over(extents, block, [yielded_by(block)[0].type], combiner=combiner)
        op.operands = first
        return op


class ProductOp(LoopOp):
    """A sum that is computed in register tiles, from two yielded factors."""

    YIELDS: ClassVar[Sequence[int]] = (2,)
    FLAGS: ClassVar[Sequence[str]]
    """The names of its unit properties."""

    result = result_def(AnyFloat)
    traits = traits_def(Pure())

    def verify_body(self) -> None:
        if not self.axes or any(value.type != self.result.type for value in self.yielded):
            raise VerifyException(f"{self.name} needs an axis, and yields values of its own type")
        if not isinstance(self.yielded[1].owner, LoadOp) or self.rhs.padded:
            raise VerifyException(f"the second value of {self.name} must be a plain load")

    @property
    def rhs(self) -> LoadOp:
        return load_of(self.yielded[1])

    def print(self, printer: Printer) -> None:
        printer.print_string("".join(f" {flag}" for flag in self.FLAGS if flag in self.properties))
        if self.operands:
            printer.print_string(" winograd")
            with printer.in_square_brackets():
                printer.print_list(self.operands, printer.print_ssa_value)
        if isinstance(taps := self.properties.get("taps"), IntegerAttr):
            printer.print_string(f" taps {taps.value.data}")
        self.print_axes(printer)
        self.print_body(printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        given = (flag for flag in cls.FLAGS if parser.parse_optional_keyword(flag))
        flags: dict[str, Attribute] = dict.fromkeys(given, UnitAttr())
        tiled: list[SSAValue] = []
        if parser.parse_optional_keyword("winograd"):
            with parser.in_square_brackets():
                tiled += parse_values(parser)
            if parser.parse_optional_keyword("taps"):
                flags["taps"] = IntegerAttr(parser.parse_integer(), i64)
        axes, extents = parse_axes(parser)
        block = parse_body(parser, axes)
        op = cls.over(extents, block, [cls.sum_type(yielded_by(block))], **flags)
        op.operands = tiled
        return op

    @staticmethod
    def sum_type(yielded: Sequence[SSAValue]) -> Attribute:
        return yielded[0].type


@irdl_op_definition
class ContractOp(ProductOp):
    """The sum of `lhs * rhs`, two loads. In a convolution, the sum has more than one axis.

    When `packed`, the rhs tensor has the shape [batch, panel, depth, width]: its columns are cut
    into panels of equal width, and the last panel is padded. The depth runs over all the axes.

    With `winograd[%y, %x]`, the first axes run over the patch of inputs behind a tile of results
    along %y and %x, and rhs is a filter after Winograd's transform. The result is that filter's
    sum over its own window. That is 3 long, or along a single axis `taps`, in parts of 4 that a
    second axis counts. A third load may give the `importance` of each channel, for
    lowering/kernel/winograd/guard.py.
    """

    name = "kernel.contract"
    FLAGS: ClassVar[Sequence[str]] = ("packed",)
    YIELDS: ClassVar[Sequence[int]] = (2, 3)

    tiled = var_operand_def(IndexType)
    taps = opt_prop_def(IntegerAttr)
    packed = opt_prop_def(UnitAttr)
    traits = traits_def(Pure())

    @property
    def lhs(self) -> LoadOp:
        return load_of(self.yielded[0])

    @property
    def importance(self) -> SSAValue | None:
        return next(iter(self.yielded[2:]), None)

    @property
    def window(self) -> int:
        """The length of a Winograd convolution's window."""
        return 3 if self.taps is None else self.taps.value.data

    @property
    def is_convolution(self) -> bool:
        return len(self.axes) > 1

    def verify_body(self) -> None:
        super().verify_body()
        if not isinstance(self.yielded[0].owner, LoadOp):
            raise VerifyException("the first value of kernel.contract must be a plain load")
        parent = self.parent_op()
        if parent is None or parent.name not in ("kernel.map", "kernel.scatter", AttentionOp.name):
            raise VerifyException("kernel.contract belongs in a map, a scatter or kernel.attention")
        if self.packed and self.rhs.source_type.rank != 4:
            raise VerifyException("a packed operand has rank 4")
        if self.importance is not None:
            load = self.importance.owner
            if not self.tiled or not isinstance(load, LoadOp) or set(load.axes) - {self.axes[-1]}:
                raise VerifyException("only Winograd's method yields a third load, by the channel")
        patch = self.extents[:-1]
        if self.taps is not None:
            parts = -(-self.window // 4)
            if len(self.tiled) != 1 or parts < 1 or patch != ((7, parts) if parts > 1 else (7,)):
                raise VerifyException("`taps` needs a patch of 7, and a part for each 4 of them")
        elif self.tiled and (len(patch) != len(self.tiled) or set(patch) not in ({4}, {6})):
            raise VerifyException("a Winograd patch is 4 or 6 long, along each axis that it tiles")


@irdl_op_definition
class AttentionOp(ProductOp):
    """The sum of `softmax(score) * value`. Where every score is -inf it is NaN, or 0 if `safe`.

    The score is any formula around one `kernel.contract`, of a query and a key. If the keys and
    the values are `cached`, those that a mask hides need not be read, even if they are NaN.

    With `bf16`, both products multiply bfloat16. The queries, keys and values are rounded to it.
    Each `exp(score - the largest)` is truncated to it, and the softmax divides by the sum of those.
    The largest may be that of the scores so far. Scores and sums stay in float32.
    """

    name = "kernel.attention"
    FLAGS: ClassVar[Sequence[str]] = ("safe", "cached", "bf16")

    safe = opt_prop_def(UnitAttr)
    cached = opt_prop_def(UnitAttr)
    bf16 = opt_prop_def(UnitAttr)

    @property
    def similarity(self) -> ContractOp:
        return next(op for op in self.block.ops if isinstance(op, ContractOp))

    def verify_body(self) -> None:
        super().verify_body()
        if (parent := self.parent_op()) is None or parent.name not in (
            "kernel.map",
            "kernel.scatter",
        ):
            raise VerifyException("kernel.attention belongs in a map or a scatter")
        if [type(op) for op in self.block.ops if op.regions] != [ContractOp]:
            raise VerifyException("a score holds one kernel.contract and no other reduction")
        if len(self.axes) != 1 or self.similarity.is_convolution:
            raise VerifyException("kernel.attention and its kernel.contract have one axis each")
        if self.bf16 and self.result.type != f32:
            raise VerifyException("only an attention in float32 can multiply bfloat16")


def load_of(factor: SSAValue) -> LoadOp:
    assert isinstance(factor.owner, LoadOp)
    return factor.owner
