"""Recognises a tensor that is computed from bytes as `(codes - zero) * scale + low`.

Libraries spell that in many ways, with views and casts in between. So it is found in the formulas,
before they are fused, and not by the names of operators.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

from xdsl.dialects import arith
from xdsl.dialects.builtin import FloatAttr, IntegerAttr, f32, i8
from xdsl.ir import SSAValue

from ....dialects.index import Expr, Shape, Var, axis
from ....dialects.kernel import LoadOp, MapOp
from ....dialects.tensor import DType, shape_of, type_of
from ...to_kernel.builder import KernelBuilder, Tensor
from ...to_kernel.scalar import Scalar
from ..axes import Point

# No library takes more operations than this, and the search branches at each.
MOST_OPERATIONS = 5
_SIGNED = arith.SIToFPOp, arith.ExtSIOp
_UNSIGNED = arith.UIToFPOp, arith.ExtUIOp


@dataclass(frozen=True)
class Read:
    """An element of a tensor."""

    tensor: SSAValue
    index: Shape

    @property
    def dtype(self) -> DType:
        return type_of(self.tensor).dtype


Term: TypeAlias = Read | float


def emit(b: KernelBuilder, term: Term, dtype: DType) -> Scalar:
    if isinstance(term, Read):
        return Tensor(b, term.tensor)[term.index].to(dtype)
    return b.scalar(term, dtype)


def varies(term: Term, along: Expr) -> bool:
    return isinstance(term, Read) and any(x.depends_on(along) for x in term.index)


def is_code(term: Term, dtype: DType) -> bool:
    """Whether it surely is one of the integers of `dtype`, a byte."""
    least, greatest = (0, 127) if dtype is DType.u7 else map(int, dtype.limits)
    return term.dtype is dtype if isinstance(term, Read) else term in range(least, greatest + 1)


def is_byte(term: Term) -> bool:
    return is_code(term, DType.i8) or is_code(term, DType.u8)


@dataclass(frozen=True)
class Dequantised:
    """`(codes - zero) * factors / divisors + low`, for the element of some tensor at `index`."""

    index: Shape
    codes: Read
    dtype: DType
    """Whether the codes count as i8 or as u8. A view may have read their tensor as the other."""
    zero: Term = 0
    factors: tuple[Term, ...] = ()
    divisors: tuple[Term, ...] = ()
    low: Term = 0

    @staticmethod
    def of(tensor: SSAValue) -> Dequantised | None:
        index = tuple(axis(f"element{n}.", x) for n, x in enumerate(shape_of(tensor)))
        if (formula := _formula_of(Read(tensor, index))) is None:
            return None
        return _Search(index, type_of(tensor).dtype.is_half).form(*formula, MOST_OPERATIONS)

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.zero, *self.factors, *self.divisors, self.low

    def at(self, index: Shape) -> Dequantised:
        """The form of another element. It holds only where `index` lies inside the tensor."""
        pairs = zip(self.index, index, strict=True)
        return self.substitute({old.variables[0]: new for old, new in pairs if old != 0})

    def substitute(self, values: Mapping[Var, Expr]) -> Dequantised:
        def moved(index: Shape) -> Shape:
            return tuple(x.substitute(values) for x in index)

        def term(x: Term) -> Term:
            return Read(x.tensor, moved(x.index)) if isinstance(x, Read) else x

        return replace(
            self,
            index=moved(self.index),
            codes=term(self.codes),
            zero=term(self.zero),
            factors=tuple(map(term, self.factors)),
            divisors=tuple(map(term, self.divisors)),
            low=term(self.low),
        )

    def code(self, b: KernelBuilder) -> Scalar:
        return emit(b, self.codes, self.dtype)

    def scaled(self, b: KernelBuilder, value: Scalar) -> Scalar:
        """`value * factors / divisors`, in the dtype of `value`."""
        for factor in self.factors:
            value *= emit(b, factor, value.dtype)
        for divisor in self.divisors:
            value /= emit(b, divisor, value.dtype)
        return value


@dataclass(frozen=True)
class _Search:
    index: Shape
    is_half: bool
    """Whether the tensor is of a half type. Then roundings to that on the way are left out."""

    def form(self, value: SSAValue, point: Point, operations: int) -> Dequantised | None:
        match op := value.owner:
            case LoadOp():
                formula = (read := _read(op, point)) and _formula_of(read)
                return self.form(*formula, operations) if formula else None
            case arith.ExtFOp() | arith.TruncFOp():
                inner = self.form(op.input, point, operations)
                rounds = inner and _makes_a_half(op) and not self.is_half and inner.terms != (0, 0)
                return None if rounds else inner
            case _ if isinstance(op, _SIGNED + _UNSIGNED):
                if op.input.type != i8:
                    return self.form(op.input, point, operations)
                codes = _read(op.input.owner, point) if isinstance(op.input.owner, LoadOp) else None
                dtype = DType.i8 if isinstance(op, _SIGNED) else DType.u8
                return codes and Dequantised(self.index, codes, dtype)
            case arith.SubiOp() | arith.SubfOp() | arith.DivfOp() if operations:
                return self._extended(op, op.lhs, op.rhs, point, operations - 1)
            case arith.MulfOp() | arith.AddfOp() if operations:
                orders = (op.lhs, op.rhs), (op.rhs, op.lhs)
                forms = (self._extended(op, *x, point, operations - 1) for x in orders)
                # A zero point is a byte too, but has fewer elements than the codes.
                return max(filter(None, forms), key=_axes_of_codes, default=None)
        return None

    def _extended(
        self, op: object, first: SSAValue, second: SSAValue, point: Point, operations: int
    ) -> Dequantised | None:
        form, term = self.form(first, point, operations), _term(second, point)
        if form is None or term is None or form.low != 0:
            return None
        match op:
            case arith.MulfOp():
                return replace(form, factors=(*form.factors, term))
            case arith.DivfOp():
                return replace(form, divisors=(*form.divisors, term))
            case arith.AddfOp():
                return replace(form, low=term)
        return replace(form, zero=term) if form.terms == (0, 0) else None


def _axes_of_codes(form: Dequantised) -> int:
    return sum(varies(form.codes, x) for x in form.index)


def _term(value: SSAValue, point: Point) -> Term | None:
    """The number or the element that `value` is, but for casts that keep it."""
    match op := value.owner:
        case LoadOp():
            if (read := _read(op, point)) is None or (formula := _formula_of(read)) is None:
                return read
            inner = _term(*formula)
            return read if inner is None or read.dtype.bits == 8 else inner
        case arith.ExtFOp() | arith.TruncFOp():
            inner = _term(op.input, point)
            return inner if inner is None or not _makes_a_half(op) or is_byte(inner) else None
        case _ if isinstance(op, _SIGNED + _UNSIGNED):
            if isinstance(inner := _term(op.input, point), Read):
                is_misread = inner.dtype.is_unsigned != isinstance(op, _UNSIGNED)
                return None if is_misread and op.input.type == inner.dtype.scalar else inner
            return inner if inner is None or inner >= 0 or isinstance(op, _SIGNED) else None
    return _constant(value)


def _constant(value: SSAValue) -> float | None:
    match value.owner:
        case arith.ConstantOp(value=FloatAttr() | IntegerAttr() as number):
            return number.value.data
    return None


def _makes_a_half(cast: arith.ExtFOp | arith.TruncFOp) -> bool:
    return isinstance(cast, arith.TruncFOp) and cast.result.type != f32


def _read(load: LoadOp, point: Point) -> Read | None:
    return None if load.padded or load.is_lookup else Read(load.source, load.index(point))


def _formula_of(read: Read) -> tuple[SSAValue, Point] | None:
    """The value in the body of the tensor's kernel, and the point that gives this element."""
    if not isinstance(kernel := read.tensor.owner, MapOp) or kernel.product or kernel.reductions:
        return None
    return kernel.yielded[0], dict(zip(kernel.axes, read.index, strict=True))


def has_seven_bits(codes: SSAValue) -> bool:
    """Whether the codes are made by a clamp to some part of 0 to 127."""
    bounds: dict[type, float | None] = {}
    value = codes
    while True:
        match op := value.owner:
            case MapOp():
                value = op.yielded[0]
            case LoadOp():
                value = op.source
            case arith.TruncIOp() | arith.FPToSIOp() if not bounds:
                value = op.input
            case arith.MinimumfOp() | arith.MaximumfOp() if type(op) not in bounds:
                value, bounds[type(op)] = op.lhs, _constant(op.rhs)
            case _:
                return len(bounds) == 2 and all(x in range(128) for x in bounds.values())
