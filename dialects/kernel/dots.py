"""The product of narrow numbers, and the op that expands compressed weights for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Self

from xdsl.dialects.builtin import AnyFloat, IntegerType, UnitAttr, f32, i8, i32
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    result_def,
    traits_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from ..syntax import parse_values
from ..tensor import DType
from .indexing import LoadOp
from .reductions import ProductOp, load_of

_CODES = DType.u4, DType.u8, DType.i8
_DEQUANTISED = (
    *([codes, DType.f32, DType.f32] for codes in _CODES),
    *([DType.u4, DType.u8, low] for low in (DType.u8, DType.i8)),
)


@irdl_op_definition
class DequantiseOp(IRDLOperation):
    """`code * step + low`, from three loads: the right factor of a `kernel.dot`, as it is stored.

    The codes are a weight [column, k], and the other two are weights [column, group], for equal
    groups along k. The result has the dtype of `low`: float32, or a byte that does not overflow.
    """

    name = "kernel.dequantise"

    code = operand_def(i8)
    step = operand_def()
    low = operand_def()
    result = result_def()
    traits = traits_def(Pure())

    def __init__(self, code: SSAValue, step: SSAValue, low: SSAValue) -> None:
        super().__init__(operands=[code, step, low], result_types=[low.type])

    @property
    def loads(self) -> list[LoadOp]:
        return list(map(load_of, self.operands))

    def verify_(self) -> None:
        if _dtypes_loaded(self.operands) not in _DEQUANTISED or self.result.type != self.low.type:
            raise VerifyException("it takes loads of codes, and of steps and lows in f32 or bytes")
        if not isinstance(dot := self.parent_op(), DotOp) or dot.dequantised is not self:
            raise VerifyException("kernel.dequantise is the right factor of a kernel.dot")
        if any(load.padded for load in self.loads):
            raise VerifyException("its loads are not padded")

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_list(self.operands, printer.print_ssa_value)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        if len(values := parse_values(parser)) != 3:
            parser.raise_error("expected a code, a step and a low")
        return cls(*values)


# The dtypes of what a dot may yield.
_BYTES = [DType.i8, DType.i8], [DType.i8, DType.u8], [DType.u8, DType.i8], [DType.u7, DType.i8]
_DOTS = (
    [DType.f32, DType.f32],
    [DType.bf16, DType.bf16],
    *_BYTES,
    *([lhs, rhs] for lhs in (DType.q8, DType.q8h) for rhs in (DType.i8, DType.u8)),
    [DType.q7, DType.i8],
    *([*factors, DType.f32] for factors in _BYTES),
    [DType.i8, DType.u8, DType.f32, DType.i32],
)


@irdl_op_definition
class DotOp(ProductOp):
    """The sum of `lhs * rhs`, where rhs is a weight in few bits: a load, or a `kernel.dequantise`.

    - Floats are summed in float32.
    - For a quantised lhs, each group is summed exactly, and the groups in float32. A u8 rhs then
      stands for itself minus `BIAS`.
    - Bytes give their exact sum, as an i32 that wraps. But if the body also yields a `scale` and
      perhaps an `offset`, each point of the other axes adds to a float32 `scale * (offset + the
      exact sum along the last axis)`.

    Where lhs has a sign, an i8 rhs is never -128.

    When `packed`, the rhs tensor has the shape [batch, panel, word, width, place in the word], and
    its steps and lows have [batch, panel, group, width].
    """

    name = "kernel.dot"
    FLAGS: ClassVar[Sequence[str]] = ("packed",)
    YIELDS: ClassVar[Sequence[int]] = (2, 3, 4)
    BIAS: ClassVar[int] = 128
    LONGEST_EXACT_SUM: ClassVar[int] = 512
    """The most products of bytes whose sum stays below 2^24, where float32 holds every integer."""

    result = result_def(IntegerType | AnyFloat)
    packed = opt_prop_def(UnitAttr)

    @property
    def lhs(self) -> LoadOp:
        return load_of(self.yielded[0])

    @property
    def dequantised(self) -> DequantiseOp | None:
        return op if isinstance(op := self.yielded[1].owner, DequantiseOp) else None

    @property
    def rhs(self) -> LoadOp:
        """The load of the right factor, or else of its codes."""
        return load_of(self.dequantised.code if self.dequantised else self.yielded[1])

    @property
    def factors(self) -> tuple[DType, DType]:
        """The dtypes that are multiplied."""
        right = load_of(self.dequantised.low) if self.dequantised else self.rhs
        return self.lhs.source_type.dtype.multiplied, right.source_type.dtype

    @property
    def scale(self) -> SSAValue | None:
        return next(iter(self.yielded[2:]), None)

    @property
    def offset(self) -> SSAValue | None:
        return next(iter(self.yielded[3:]), None)

    @property
    def has_groups(self) -> bool:
        """Whether each run along the last axis has a scale."""
        return self.scale is not None or self.lhs.source_type.dtype.is_quantised

    @property
    def has_offsets(self) -> bool:
        is_biased = self.lhs.source_type.dtype.is_quantised and self.factors[1] is DType.u8
        return self.offset is not None or is_biased

    @property
    def per_word(self) -> int:
        """How many numbers of the left factor share a 32-bit word, which is one step."""
        return 32 // self.lhs.source_type.dtype.bits

    @property
    def steps_per_word(self) -> int:
        """For how many steps a word of the right factor has numbers."""
        return 32 // self.rhs.source_type.dtype.bits // self.per_word

    @staticmethod
    def sum_type(yielded: Sequence[SSAValue]) -> Attribute:
        return i32 if [value.type for value in yielded] == [i8, i8] else f32

    def verify_body(self) -> None:
        values = list(self.yielded)
        if self.dequantised:
            values[1] = self.dequantised.low
        if _dtypes_loaded(values) not in _DOTS or self.result.type != self.sum_type(self.yielded):
            raise VerifyException("kernel.dot yields loads: two floats, or two bytes, f32 and i32")
        parent = self.parent_op()
        if parent is None or parent.name not in ("kernel.map", "kernel.scatter"):
            raise VerifyException("kernel.dot belongs in a map or a scatter")
        run, last = self.lhs.source_type.shape[-1:], self.axes[-1:]
        length = (run[0].constant or 0) if run and run == self.extents[-1:] else 0
        word = self.per_word * self.steps_per_word
        if not length or length % word or tuple(self.lhs.axes[-1:]) != last:
            raise VerifyException("its last axis is that of its lhs tensor, in whole words")
        if self.has_groups and length > self.LONGEST_EXACT_SUM:
            raise VerifyException(f"at most {self.LONGEST_EXACT_SUM} bytes share a scale")
        if any(last[0] in load_of(value).axes for value in values[2:]):
            raise VerifyException("a scale and an offset cannot vary along the last axis")
        if self.rhs.padded or (self.packed and self.rhs.source_type.rank != 5):
            raise VerifyException("its rhs is not padded, and has rank 5 when it is packed")


def _dtypes_loaded(values: Sequence[SSAValue]) -> list[DType | None]:
    return [x.owner.source_type.dtype if isinstance(x.owner, LoadOp) else None for x in values]
