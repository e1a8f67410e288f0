"""Vectors of float64 with Python's operators, in which the elementary functions are written."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from xdsl.dialects import arith, scf, vector
from xdsl.dialects import math as ops
from xdsl.dialects.builtin import StringAttr, f64, i1, i64
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from ....dialects.native import LibmOp
from ..emitter import Emitter, lanes_of

MANTISSA_BITS, EXPONENT_BIAS = 52, 1023
# Adding this rounds to an integer, and leaves that integer in the low bits.
ROUNDER = 1.5 * 2**MANTISSA_BITS


def bits_of(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]


@dataclass(frozen=True)
class Evaluation:
    """Where a function is emitted, and for which kind of result."""

    b: Emitter
    is_double: bool
    """Whether the result is a float64. Otherwise it is rounded to float32, as the operands were."""
    has_fma: bool

    @property
    def bits(self) -> int:
        """How many bits of a polynomial must be right, to add little to the result's rounding."""
        return 58 if self.is_double else 32


@dataclass(frozen=True)
class Value:
    """A float64, its bits or a condition, in each lane."""

    within: Evaluation
    ssa: SSAValue

    def like(self, other: Value | float) -> Value:
        """`other`, where a Python number becomes a float64."""
        if isinstance(other, Value):
            return other
        return Value(self.within, self.within.b.constant(float(other), f64))

    def apply(
        self, op: type[Operation], *others: Value | float, result: Attribute | None = None
    ) -> Value:
        return Value(self.within, self.within.b.apply(op, *_raw(self, *others), result=result))

    def __add__(self, other: Value | float) -> Value:
        return Value(self.within, self.within.b.add(*_raw(self, other)))

    def __sub__(self, other: Value | float) -> Value:
        return Value(self.within, self.within.b.sub(*_raw(self, other)))

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Value | float) -> Value:
        return self.apply(arith.MulfOp, other)

    def __truediv__(self, other: Value | float) -> Value:
        return self.apply(arith.DivfOp, other)

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        return self.apply(arith.NegfOp)

    def __abs__(self) -> Value:
        return self.apply(ops.AbsFOp)

    def __and__(self, other: Value | int) -> Value:
        return self.apply(arith.AndIOp, other)

    def __or__(self, other: Value | int) -> Value:
        return self.apply(arith.OrIOp, other)

    def __xor__(self, other: Value | int) -> Value:
        return self.apply(arith.XOrIOp, other)

    def __lshift__(self, count: int) -> Value:
        return self.apply(arith.ShLIOp, count)

    def __rshift__(self, count: int) -> Value:
        return self.apply(arith.ShRUIOp, count)

    def __lt__(self, other: Value | float) -> Value:
        return self.compare("olt", other)

    def __gt__(self, other: Value | float) -> Value:
        return self.compare("ogt", other)

    def equals(self, other: Value | float) -> Value:
        return self.compare("oeq", other)

    def compare(self, predicate: str, other: Value | float) -> Value:
        return Value(self.within, self.within.b.compare(predicate, *_raw(self, other)))

    def select(self, if_true: Value | float, if_false: Value | float) -> Value:
        return self.apply(arith.SelectOp, self.like(if_true), self.like(if_false))

    def at_least(self, bound: Value | float) -> Value:
        """The greater of this and `bound`. A NaN stays one."""
        return (self < bound).select(bound, self)

    def at_most(self, bound: Value | float) -> Value:
        return (self > bound).select(bound, self)

    def fma(self, factor: Value | float, term: Value | float) -> Value:
        """self * factor + term. It rounds twice on a CPU without the instruction."""
        return self.apply(ops.FmaOp, factor, term)

    def product_error(self, factor: Value, product: Value) -> Value:
        """Exactly self * factor - product, where `product` is the rounded one."""
        if self.within.has_fma:
            return self.fma(factor, -product)
        (a, b), (c, d) = self._halves(), factor._halves()  # Dekker's method
        return a * c - product + a * d + b * c + b * d

    def minus_product(self, x: Value, y: Value | float) -> Value:
        """Exactly self - x * y, where that is a float64 and the terms nearly cancel."""
        if self.within.has_fma:
            return (-x).fma(y, self)
        product = x * y
        return self - product - x.product_error(self.like(y), product)

    def _halves(self) -> tuple[Value, Value]:
        """Two numbers of 26 bits that add up to this."""
        high = ((self.bits + (1 << 26)) & -(1 << 27)).as_float
        return high, self - high

    def polynomial(self, coefficients: Sequence[Decimal]) -> Value:
        total = self.like(float(coefficients[-1]))
        for coefficient in reversed(coefficients[:-1]):
            total = total.fma(self, float(coefficient))
        return total

    def with_sign_of(self, other: Value) -> Value:
        return self.apply(ops.CopySignOp, other)

    @property
    def bits(self) -> Value:
        return self.apply(arith.BitcastOp, result=i64)

    @property
    def as_float(self) -> Value:
        return self.apply(arith.BitcastOp, result=f64)

    @property
    def nearest_integer(self) -> Value:
        return self.apply(ops.RoundEvenOp)

    @property
    def power_of_two(self) -> Value:
        """2 to the power of this, which is a whole number from -1022 to 1023."""
        return ((self + (ROUNDER + EXPONENT_BIAS)).bits << MANTISSA_BITS).as_float

    def unless(self, is_rare: Value, function: str, *operands: Value) -> Value:
        """This, but in the lanes that are rare, a function of the C library.

        It is only called if there is such a lane.
        """
        b, outer, taken = self.within.b, self.within.b.block, Block()
        any_is_rare = is_rare.ssa
        if lanes_of(any_is_rare):
            either = {"kind": vector.CombiningKindAttr(vector.CombiningKindFlag.OR)}
            reduction = vector.ReductionOp.create(
                operands=[any_is_rare], result_types=[i1], properties=either
            )
            any_is_rare = b.emit(reduction).dest
        b.block = taken
        called = b.apply(LibmOp, *_raw(*operands), function=StringAttr(function))
        b.emit(scf.YieldOp(b.select(is_rare.ssa, called, self.ssa)))
        b.block = skipped = Block()
        b.emit(scf.YieldOp(self.ssa))
        b.block = outer
        branch = scf.IfOp(any_is_rare, [self.ssa.type], Region(taken), Region(skipped))
        return Value(self.within, b.emit(branch).results[0])


def _raw(*operands: Value | float) -> list[SSAValue | float]:
    return [x.ssa if isinstance(x, Value) else x for x in operands]
