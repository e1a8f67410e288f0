"""The tensor type of the two graph levels: `f32[batch, seq, 384]`. Always dense and row-major."""

from __future__ import annotations

import builtins
import math
from collections.abc import Iterable
from enum import Enum

import numpy as np
from xdsl.dialects import builtin
from xdsl.ir import Attribute, Data, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from ..bfloat16 import BFLOAT16
from ..uint4 import UINT4
from .index import Expr, Index, Shape, ceil_div, product
from .syntax import format_shape, parse_shape

# After each group of a quantised tensor come so many 32-bit words.
TRAILER_WORDS = 2
# No scale is smaller, so that its reciprocal is finite.
LEAST_SCALE = 2.0**-126


class DType(Enum):
    """An element type. The member's name is its syntax, and its value is PyTorch's name for it."""

    bool = "bool"
    u4 = "uint4"
    """Only for weights. It is stored two to a byte, and is a byte in a register."""
    u7 = "uint7"
    """A byte below 128, which reads the same with and without a sign."""
    u8 = "uint8"
    i8 = "int8"
    i16 = "int16"
    i32 = "int32"
    i64 = "int64"
    f16 = "float16"
    bf16 = "bfloat16"
    f32 = "float32"
    f64 = "float64"
    q8 = "quantised"
    """Floats that are rounded as they are stored. Each run along the last axis is a group: a byte
    for each number, and then a trailer with their float32 scale, and -128 times their sum."""
    q8h = "rotated and quantised"
    """Like q8, after a Hadamard rotation of each 16 numbers."""
    q7 = "quantised without sign"
    """Like q8, for floats that are never negative. Its trailer has no sum."""

    @staticmethod
    def of(array: np.ndarray) -> DType:
        return DType(array.dtype.names[0] if array.dtype.names else array.dtype.name)

    @staticmethod
    def of_scalar(type: Attribute) -> DType:
        """The dtype of a value in a register. Integers count as signed."""
        return _BY_SCALAR[type]

    @property
    def numpy(self) -> np.dtype:
        return np.dtype(_NOT_IN_NUMPY.get(self, self.value))

    @property
    def is_float(self) -> builtins.bool:
        return self in _FLOATS

    @property
    def is_half(self) -> builtins.bool:
        return self in (DType.f16, DType.bf16)

    @property
    def is_quantised(self) -> builtins.bool:
        return self in (DType.q8, DType.q8h, DType.q7)

    @property
    def multiplied(self) -> DType:
        """The dtype that a microkernel sees."""
        return DType.u7 if self is DType.q7 else DType.i8 if self.is_quantised else self

    @property
    def computed(self) -> DType:
        """The dtype that arithmetic is done in. The others are only stored."""
        if self.is_half or self.is_quantised:
            return DType.f32
        return DType.u8 if self is DType.u4 else self

    @property
    def bits(self) -> int:
        return 4 if self is DType.u4 else 8 * self.multiplied.numpy.itemsize

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value."""
        if self.is_float:
            return -math.inf, math.inf
        if self is DType.bool:
            return False, True
        info = np.iinfo(self.numpy)
        return info.min, info.max

    @property
    def as_integer(self) -> DType:
        """The signed integer of this width."""
        return DType(f"int{self.bits}")

    @property
    def is_unsigned(self) -> builtins.bool:
        return self in (DType.bool, DType.u4, DType.u7, DType.u8)

    @property
    def scalar(self) -> Attribute:
        """The type of one element in a register."""
        return builtin.i1 if self is DType.bool else self.computed.stored

    @property
    def is_pytorchs(self) -> builtins.bool:
        """Whether a model can have tensors of this type. The others come from a lower precision."""
        return not self.is_quantised and self not in (DType.u4, DType.u7)

    @property
    def stored(self) -> Attribute:
        """The type of one element in memory."""
        return _FLOATS.get(self) or builtin.IntegerType(self.bits)


_NOT_IN_NUMPY = {DType.bf16: BFLOAT16, DType.u4: UINT4, DType.u7: np.uint8}
_NOT_IN_NUMPY |= {x: np.float32 for x in DType if x.is_quantised}
_FLOATS = {
    DType.f16: builtin.f16,
    DType.bf16: builtin.bf16,
    DType.f32: builtin.f32,
    DType.f64: builtin.f64,
}
_BY_SCALAR = {x.stored: x for x in DType if not (x.is_unsigned or x.is_quantised)} | {
    builtin.i1: DType.bool
}


@irdl_attr_definition
class TensorType(Data[tuple[DType, Shape]], TypeAttribute):
    name = "graph.tensor"

    @staticmethod
    def of(dtype: DType, shape: Iterable[Index]) -> TensorType:
        return TensorType((dtype, tuple(map(Expr.of, shape))))

    @property
    def dtype(self) -> DType:
        return self.data[0]

    @property
    def shape(self) -> Shape:
        return self.data[1]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def elements(self) -> Expr:
        return product(self.shape)

    @property
    def bytes(self) -> Expr:
        if self.dtype is DType.u4:  # which is read in whole words
            return ceil_div(self.elements, 8) * 4
        if self.dtype.is_quantised:
            return product(self.shape[:-1]) * (self.shape[-1] + 4 * TRAILER_WORDS)
        return self.elements * self.dtype.numpy.itemsize

    @property
    def buffer_length(self) -> Expr:
        """How many elements of the `stored` type hold it."""
        return self.bytes if self.dtype.is_quantised else self.elements

    def is_single(self, dtype: DType) -> bool:
        return self.dtype is dtype and self.elements == 1

    @property
    def text(self) -> str:
        return self.dtype.name + format_shape(self.shape)

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[DType, Shape]:
        with parser.in_angle_brackets():
            return parse_tensor_type(parser).data

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.text}>")

    def verify(self) -> None:
        if not all(extent.is_size and (extent.constant or 0) >= 0 for extent in self.shape):
            raise VerifyException(f"{self.text} has an extent that is not a size")
        if self.dtype.is_quantised and (self.rank < 2 or (self.shape[-1].constant or 1) % 16):
            raise VerifyException(f"{self.text} needs rows of groups, of a multiple of 16 numbers")


def parse_dtype(parser: AttrParser) -> DType:
    return DType[parser.parse_keyword_in(list(DType.__members__))]


def parse_tensor_type(parser: AttrParser) -> TensorType:
    return TensorType.of(parse_dtype(parser), parse_shape(parser))


def parse_tensor_types(parser: AttrParser) -> list[TensorType]:
    return parser.parse_comma_separated_list(
        parser.Delimiter.NONE, lambda: parse_tensor_type(parser)
    )


def type_of(value: SSAValue) -> TensorType:
    assert isinstance(value.type, TensorType), f"{value} is not a tensor"
    return value.type


def shape_of(value: SSAValue) -> Shape:
    return type_of(value).shape
