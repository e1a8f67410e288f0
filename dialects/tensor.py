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
    def computed(self) -> DType:
        """The dtype that arithmetic is done in. Half types and u4 are only stored."""
        return DType.f32 if self.is_half else DType.u8 if self is DType.u4 else self

    @property
    def bits(self) -> int:
        return 4 if self is DType.u4 else 8 * self.numpy.itemsize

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
    def stored(self) -> Attribute:
        """The type of one element in memory."""
        return _FLOATS.get(self) or builtin.IntegerType(self.bits)


_NOT_IN_NUMPY = {DType.bf16: BFLOAT16, DType.u4: UINT4, DType.u7: np.uint8}
_FLOATS = {
    DType.f16: builtin.f16,
    DType.bf16: builtin.bf16,
    DType.f32: builtin.f32,
    DType.f64: builtin.f64,
}
_BY_SCALAR = {x.stored: x for x in DType if not x.is_unsigned} | {builtin.i1: DType.bool}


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
        return self.elements * self.dtype.numpy.itemsize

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
