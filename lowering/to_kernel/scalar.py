"""One element in a kernel's body, with PyTorch's arithmetic as Python operators."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np
from xdsl.builder import Builder
from xdsl.dialects import arith
from xdsl.dialects import math as ops
from xdsl.dialects.builtin import AnyFloat, FloatAttr, IndexType, IntegerAttr, IntegerType, f32
from xdsl.ir import Attribute, Operation, SSAValue

from ...dialects import native
from ...dialects.tensor import DType

BinaryOp: TypeAlias = Callable[[SSAValue, SSAValue], Operation]


def constant_op(number: float, type: Attribute) -> arith.ConstantOp:
    """An `arith.constant`, converted as in C: floats overflow to infinity, and integers wrap."""
    if isinstance(type, AnyFloat):
        with np.errstate(over="ignore"):
            rounded = float(np.float32(number)) if type == f32 else float(number)
        return arith.ConstantOp(FloatAttr(rounded, type))
    assert isinstance(type, IntegerType | IndexType)
    return arith.ConstantOp(IntegerAttr(int(number), type, truncate_bits=True))


@dataclass(frozen=True)
class Scalar:
    """A scalar value with its dtype. An operator converts its other operand to this dtype.

    A half is held as a float32. Arithmetic on it gives a float32, which only `to` rounds.
    """

    builder: Builder
    value: SSAValue
    dtype: DType

    @staticmethod
    def constant(builder: Builder, number: float, dtype: DType) -> Scalar:
        op = constant_op(bool(number) if dtype is DType.bool else number, dtype.scalar)
        return Scalar(builder, builder.insert(op).result, dtype.computed).to(dtype)

    def like(self, other: Scalar | float) -> Scalar:
        if isinstance(other, Scalar):
            return other.to(self.dtype.computed)
        return Scalar.constant(self.builder, other, self.dtype.computed)

    def apply(self, op: Callable[..., Operation], *others: Scalar | float) -> Scalar:
        """Emit an op whose operands and result have one type, such as `math.ExpOp`."""
        return self._emit(op(self.value, *(self.like(other).value for other in others)))

    def _emit(self, op: Operation, dtype: DType | None = None) -> Scalar:
        result = self.builder.insert(op).results[0]
        return Scalar(self.builder, result, dtype or self.dtype.computed)

    def to(self, dtype: DType) -> Scalar:
        source = self.dtype
        if dtype is source:
            return self
        if dtype is DType.bool:
            return self.compare("ne", 0)
        if dtype.is_half:
            half = self.builder.insert(arith.TruncFOp(self.to(DType.f32).value, dtype.stored))
            return self._emit(arith.ExtFOp(half, f32), dtype)
        if dtype.is_quantised:  # it is rounded with its group, as it is stored
            return Scalar(self.builder, self.to(DType.f32).value, dtype)
        if source.scalar == dtype.scalar:
            return Scalar(self.builder, self.value, dtype)
        widens = source is DType.bool or source.numpy.itemsize < dtype.numpy.itemsize
        if source.is_float and dtype.is_float:
            cast = arith.ExtFOp if widens else arith.TruncFOp
        elif dtype.is_float:
            cast = arith.UIToFPOp if source.is_unsigned else arith.SIToFPOp
        elif source.is_float:
            if dtype.numpy.itemsize < 4:  # through a wide integer, so that -1.0 wraps to 255
                return self.to(DType.i32).to(dtype)
            cast = arith.FPToSIOp
        elif widens:
            cast = arith.ExtUIOp if source.is_unsigned else arith.ExtSIOp
        else:
            cast = arith.TruncIOp
        return self._emit(cast.create(operands=[self.value], result_types=[dtype.scalar]), dtype)

    def compare(self, relation: str, other: Scalar | float) -> Scalar:
        """Compare with `other` by eq, ne, lt, le, gt or ge. Only ne holds for a NaN."""
        operands = self.value, self.like(other).value
        if self.dtype.is_float:
            op = arith.CmpfOp(*operands, "une" if relation == "ne" else f"o{relation}")
        else:
            sign = "" if relation in ("eq", "ne") else "u" if self.dtype.is_unsigned else "s"
            op = arith.CmpiOp(*operands, sign + relation)
        return self._emit(op, DType.bool)

    def select(self, if_true: Scalar | float, if_false: Scalar | float) -> Scalar:
        """`if_true` where this is nonzero, else `if_false`. The first `Scalar` sets the dtype."""
        model = if_true if isinstance(if_true, Scalar) else if_false
        assert isinstance(model, Scalar)
        choices = (model.like(choice).value for choice in (if_true, if_false))
        return self._emit(arith.SelectOp(self.to(DType.bool).value, *choices), model.dtype.computed)

    def equals(self, other: Scalar | float) -> Scalar:
        return self.compare("eq", other)

    @property
    def is_nan(self) -> Scalar:
        return self.compare("ne", self)

    def libm(self, function: str, *others: Scalar | float) -> Scalar:
        return self.apply(partial(native.LibmOp, function), *others)

    def reinterpreted(self, dtype: DType) -> Scalar:
        """This value bitcast to another dtype of the same width."""
        if DType.bool in (self.dtype, dtype):
            return self.to(dtype)
        bits = (
            self._emit(arith.TruncFOp(self.value, self.dtype.stored))
            if self.dtype.is_half
            else self
        )
        if bits.value.type != dtype.stored:
            bits = self._emit(arith.BitcastOp(bits.value, dtype.stored))
        if dtype.is_half:
            bits = self._emit(arith.ExtFOp(bits.value, f32))
        return Scalar(self.builder, bits.value, dtype)

    def clamped(self, lowest: Scalar | float, highest: Scalar | float) -> Scalar:
        return self.maximum(lowest).minimum(highest)

    def quotient(self, other: Scalar | float) -> Scalar:
        """Integer division, towards zero. It never traps: dividing by 0 is checked elsewhere."""
        divisor = self.like(other)
        if self.dtype.is_unsigned:
            return self.apply(arith.DivUIOp, divisor.maximum(1))
        negates = divisor.equals(-1)  # the least integer would overflow
        safe = (negates | divisor.equals(0)).select(1, divisor)
        return negates.select(-self, self.apply(arith.DivSIOp, safe))

    def _by_dtype(
        self,
        other: Scalar | float,
        floats: BinaryOp,
        signed: BinaryOp,
        unsigned: BinaryOp | None = None,
    ) -> Scalar:
        integers = (self.dtype.is_unsigned and unsigned) or signed
        return self.apply(floats if self.dtype.is_float else integers, other)

    def maximum(self, other: Scalar | float) -> Scalar:
        return self._by_dtype(other, arith.MaximumfOp, arith.MaxSIOp, arith.MaxUIOp)

    def minimum(self, other: Scalar | float) -> Scalar:
        return self._by_dtype(other, arith.MinimumfOp, arith.MinSIOp, arith.MinUIOp)

    def __add__(self, other: Scalar | float) -> Scalar:
        if self.dtype is DType.bool:
            return self | other
        return self._by_dtype(other, arith.AddfOp, arith.AddiOp)

    def __sub__(self, other: Scalar | float) -> Scalar:
        return self._by_dtype(other, arith.SubfOp, arith.SubiOp)

    def __rsub__(self, other: float) -> Scalar:
        return self.like(other) - self

    def __mul__(self, other: Scalar | float) -> Scalar:
        return self._by_dtype(other, arith.MulfOp, arith.MuliOp)

    def __truediv__(self, other: Scalar | float) -> Scalar:
        return self.apply(arith.DivfOp, other)

    def __rtruediv__(self, other: float) -> Scalar:
        return self.like(other) / self

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Scalar:
        return self.apply(arith.NegfOp) if self.dtype.is_float else self.like(0) - self

    def __abs__(self) -> Scalar:
        return self.apply(ops.AbsFOp) if self.dtype.is_float else (self < 0).select(-self, self)

    def __lshift__(self, bits: Scalar | int) -> Scalar:
        return self.apply(arith.ShLIOp, bits)

    def __rshift__(self, bits: Scalar | int) -> Scalar:
        return self.apply(arith.ShRUIOp if self.dtype.is_unsigned else arith.ShRSIOp, bits)

    def __and__(self, other: Scalar | float) -> Scalar:
        return self.apply(arith.AndIOp, other)

    def __or__(self, other: Scalar | float) -> Scalar:
        return self.apply(arith.OrIOp, other)

    def __xor__(self, other: Scalar | float) -> Scalar:
        return self.apply(arith.XOrIOp, other)

    def __invert__(self) -> Scalar:
        return self ^ -1

    def __lt__(self, other: Scalar | float) -> Scalar:
        return self.compare("lt", other)

    def __gt__(self, other: Scalar | float) -> Scalar:
        return self.compare("gt", other)

    def __le__(self, other: Scalar | float) -> Scalar:
        return self.compare("le", other)

    def __ge__(self, other: Scalar | float) -> Scalar:
        return self.compare("ge", other)
