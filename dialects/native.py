"""Level 3 is xDSL's func, scf, arith, math, vector and memref. These ops add what those lack."""

from collections.abc import Sequence
from typing import ClassVar, Self

from xdsl.dialects import arith
from xdsl.dialects.builtin import (
    I64,
    FlatSymbolRefAttrConstr,
    IndexType,
    IntegerAttr,
    MemRefType,
    StringAttr,
    SymbolRefAttr,
    VectorType,
    bf16,
    f32,
    i1,
    i32,
    i64,
)
from xdsl.ir import Attribute, Dialect, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    VarConstraint,
    irdl_op_definition,
    irdl_to_attr_constraint,
    operand_def,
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
from xdsl.utils.type import get_element_type_or_self

from .syntax import parse_text, parse_value, parse_values

PREDICATES = {
    arith.CmpfOp.name: arith.CMPF_COMPARISON_OPERATIONS,
    arith.CmpiOp.name: arith.CMPI_COMPARISON_OPERATIONS,
}
SCALAR_ONLY = {
    *PREDICATES,
    *(f"arith.{name}" for name in ("select", "index_cast", "extui", "extsi", "trunci")),
    *(f"arith.{name}" for name in ("sitofp", "uitofp", "fptosi")),
}
# The C functions that may be called, and how many operands each takes.
LIBM = {
    **dict.fromkeys(("erfc", "lgamma", "j0", "j1", "y0", "y1", "sin", "cos", "tan"), 1),
    **dict.fromkeys(("fmod", "hypot"), 2),
}


@irdl_op_definition
class LanewiseOp(IRDLOperation):
    """An `arith` op on each lane of vectors, for the ops that xDSL defines on scalars only."""

    name = "native.lanewise"

    scalar_op = prop_def(StringAttr)
    predicate = opt_prop_def(IntegerAttr[I64])
    inputs = var_operand_def(VectorType)
    result = result_def(VectorType)
    traits = traits_def(Pure())

    def __init__(
        self, op: str, inputs: Sequence[SSAValue], result: Attribute, predicate: Attribute | None
    ) -> None:
        properties = {"scalar_op": StringAttr(op), "predicate": predicate}
        super().__init__(operands=[inputs], result_types=[result], properties=properties)

    def verify_(self) -> None:
        op = self.scalar_op.data
        if op not in SCALAR_ONLY or (op in PREDICATES) != (self.predicate is not None):
            raise VerifyException(f"{op} has no lanewise form with these attributes")
        for type in self.inputs.types:
            if not isinstance(type, VectorType) or type.shape != self.result.type.shape:
                raise VerifyException("operands and result need the same number of lanes")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.scalar_op.data} ")
        if self.predicate is not None:
            printer.print_string(f"{PREDICATES[self.scalar_op.data][self.predicate.value.data]}, ")
        printer.print_list(self.inputs, printer.print_ssa_value)
        printer.print_string(" : ")
        printer.print_attribute(self.result.type)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        op, predicate = parser.parse_identifier(), None
        if op in PREDICATES:
            names = PREDICATES[op]
            predicate = IntegerAttr(names.index(parser.parse_keyword_in(names)), i64)
            parser.parse_punctuation(",")
        inputs = parse_values(parser)
        parser.parse_punctuation(":")
        return cls(op, inputs, parser.parse_type(), predicate)


@irdl_op_definition
class LanesOp(IRDLOperation):
    """The vector 0, 1, 2, ..."""

    name = "native.lanes"

    result = result_def(VectorType[IndexType])
    traits = traits_def(Pure())
    assembly_format = "attr-dict `:` type($result)"


@irdl_op_definition
class GatherOp(IRDLOperation):
    """Loads each lane from its own offset. Lanes outside the mask are 0 and touch no memory."""

    name = "native.gather"

    buffer = operand_def(MemRefType)
    offsets = operand_def(VectorType[IndexType])
    mask = opt_operand_def(VectorType.constr(i1))
    result = result_def(VectorType)
    assembly_format = (
        "$buffer `[` $offsets `]` (`mask` $mask^ `:` type($mask))? attr-dict "
        "`:` type($buffer) `,` type($offsets) `->` type($result)"
    )


@irdl_op_definition
class ScatterOp(IRDLOperation):
    """Stores each lane inside the mask at its own offset."""

    name = "native.scatter"

    value = operand_def(VectorType)
    buffer = operand_def(MemRefType)
    offsets = operand_def(VectorType[IndexType])
    mask = opt_operand_def(VectorType.constr(i1))
    assembly_format = (
        "$value `,` $buffer `[` $offsets `]` (`mask` $mask^ `:` type($mask))? attr-dict "
        "`:` type($value) `,` type($buffer) `,` type($offsets)"
    )


@irdl_op_definition
class OpaqueOp(IRDLOperation):
    """An optimisation barrier: it returns its operand, about which LLVM then knows nothing."""

    name = "native.opaque"

    value = operand_def(IndexType)
    result = result_def(IndexType)
    traits = traits_def(Pure())
    assembly_format = "$value attr-dict"


@irdl_op_definition
class PrefetchOp(IRDLOperation):
    """Prefetches a line into the second-level cache. The offset may lie outside the buffer."""

    name = "native.prefetch"

    buffer = operand_def(MemRefType)
    offset = operand_def(IndexType)
    assembly_format = "$buffer `[` $offset `]` attr-dict `:` type($buffer)"


@irdl_op_definition
class WordsOp(IRDLOperation):
    """A buffer of narrow numbers, seen as 32-bit words."""

    name = "native.words"

    buffer = operand_def(MemRefType)
    result = result_def(MemRefType.constr(i32))
    traits = traits_def(Pure())
    assembly_format = "$buffer attr-dict `:` type($buffer) `to` type($result)"


@irdl_op_definition
class DotOp(IRDLOperation):
    """Adds to each lane of `sums` the products of the numbers in that word of `lhs` and `rhs`.

    The `microkernel` names the instruction, and with it the type of those numbers.
    """

    name = "native.dot"

    T: ClassVar = VarConstraint("T", irdl_to_attr_constraint(VectorType))
    WORDS: ClassVar = VarConstraint("WORDS", VectorType.constr(i32))

    microkernel = prop_def(StringAttr)
    lhs = operand_def(WORDS)
    rhs = operand_def(WORDS)
    sums = operand_def(T)
    result = result_def(T)
    traits = traits_def(Pure())
    assembly_format = (
        "$microkernel $lhs `,` $rhs `,` $sums attr-dict `:` type($lhs) `->` type($result)"
    )

    def verify_(self) -> None:
        assert isinstance(self.lhs.type, VectorType)
        if self.result.type not in [VectorType(x, self.lhs.type.shape) for x in (f32, i32)]:
            raise VerifyException("each word adds to an f32 or an i32")


@irdl_op_definition
class RoundOp(IRDLOperation):
    """Rounds float32 to bfloat16, by the instruction that comes with a dot product of those.

    Like that product, it may take a subnormal number for zero.
    """

    name = "native.round"

    input = operand_def(VectorType.constr(f32))
    result = result_def(VectorType.constr(bf16))
    traits = traits_def(Pure())
    assembly_format = "$input attr-dict `:` type($input) `to` type($result)"


@irdl_op_definition
class ParallelOp(IRDLOperation):
    """Calls `callee(begin, end, *arguments)` until each task is done, `grain` tasks at a time."""

    name = "native.parallel"

    callee = prop_def(FlatSymbolRefAttrConstr)
    tasks = operand_def(IndexType)
    grain = operand_def(IndexType)
    threads = operand_def(IndexType)
    arguments = var_operand_def()
    assembly_format = (
        "$callee `(` $arguments `)` `tasks` $tasks `grain` $grain `on` $threads attr-dict "
        "`:` `(` type($arguments) `)`"
    )

    def __init__(
        self, callee: str, split: Sequence[SSAValue], arguments: Sequence[SSAValue]
    ) -> None:
        super().__init__(operands=[*split, arguments], properties={"callee": SymbolRefAttr(callee)})


@irdl_op_definition
class WeightOp(IRDLOperation):
    """The weight or the state called `key`, which lies `offset` bytes into `block`."""

    name = "native.weight"

    block = operand_def(MemRefType)
    key = prop_def(StringAttr)
    offset = prop_def(IntegerAttr[I64])
    result = result_def(MemRefType)
    traits = traits_def(Pure())

    def __init__(self, key: str, block: SSAValue, offset: int, type: Attribute) -> None:
        properties = {"key": StringAttr(key), "offset": IntegerAttr(offset, i64)}
        super().__init__(operands=[block], result_types=[type], properties=properties)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_string_literal(self.key.data)
        printer.print_string(" at ")
        printer.print_ssa_value(self.block)
        printer.print_string(f"[{self.offset.value.data}] : ")
        printer.print_attribute(self.result.type)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        key = parse_text(parser)
        parser.parse_keyword("at")
        block = parse_value(parser)
        with parser.in_square_brackets():
            offset = parser.parse_integer()
        parser.parse_punctuation(":")
        return cls(key, block, offset, parser.parse_type())


@irdl_op_definition
class LibmOp(IRDLOperation):
    """A function of the C library that `math` lacks, on each lane. Kernels use it too."""

    name = "native.libm"

    function = prop_def(StringAttr)
    inputs = var_operand_def()
    result = result_def()
    traits = traits_def(Pure())

    def __init__(self, function: str, *inputs: SSAValue) -> None:
        properties = {"function": StringAttr(function)}
        super().__init__(operands=[inputs], result_types=[inputs[0].type], properties=properties)

    def verify_(self) -> None:
        if self.inputs.types != (self.result.type,) * LIBM.get(self.function.data, -1):
            raise VerifyException(f"there is no {self.function.data} for these operands")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.function.data} ")
        printer.print_list(self.inputs, printer.print_ssa_value)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        function, inputs = parser.parse_identifier(), parse_values(parser)
        return cls(function, *inputs) if inputs else parser.raise_error("expected a %value")


class _FunctionOp(IRDLOperation):
    """A function of one float, which neither `math` nor the C library has."""

    T: ClassVar = VarConstraint("T", arith.floatingPointLike)

    input = operand_def(T)
    result = result_def(T)
    traits = traits_def(Pure())
    assembly_format = "$input attr-dict `:` type($result)"

    def __init__(self, input: SSAValue) -> None:
        super().__init__(operands=[input], result_types=[input.type])


@irdl_op_definition
class NormalCdfOp(_FunctionOp):
    """(1 + erf(x / sqrt(2))) / 2 in float32, for GELU. Only its absolute error is small."""

    name = "native.normal_cdf"

    def verify_(self) -> None:
        if get_element_type_or_self(self.input.type) != f32:
            raise VerifyException("native.normal_cdf is for float32")


@irdl_op_definition
class ErfInvOp(_FunctionOp):
    name = "native.erfinv"


@irdl_op_definition
class FailIfOp(IRDLOperation):
    """If the condition holds, the function returns `status` at once.

    `cause` says what its report then holds, and `message` says who failed.
    """

    name = "native.fail_if"

    condition = operand_def(i1)
    status = prop_def(IntegerAttr[I64])
    cause = prop_def(StringAttr)
    message = prop_def(StringAttr)

    def __init__(self, condition: SSAValue, status: int, cause: str, message: str) -> None:
        texts = {"cause": StringAttr(cause), "message": StringAttr(message)}
        super().__init__(
            operands=[condition], properties={"status": IntegerAttr(status, i64), **texts}
        )

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_ssa_value(self.condition)
        printer.print_string(f", {self.status.value.data}, {self.cause.data} ")
        printer.print_string_literal(self.message.data)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        condition = parse_value(parser)
        parser.parse_punctuation(",")
        status = parser.parse_integer()
        parser.parse_punctuation(",")
        return cls(condition, status, parser.parse_identifier(), parse_text(parser))


Native = Dialect(
    "native",
    [
        LanewiseOp,
        LanesOp,
        GatherOp,
        ScatterOp,
        OpaqueOp,
        PrefetchOp,
        WordsOp,
        DotOp,
        RoundOp,
        ParallelOp,
        WeightOp,
        LibmOp,
        NormalCdfOp,
        ErfInvOp,
        FailIfOp,
    ],
)
