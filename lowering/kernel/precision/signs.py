"""Proves that a float is never below zero, as after a ReLU. It may still be NaN."""

from collections.abc import Sequence

from xdsl.dialects import arith
from xdsl.dialects import math as ops
from xdsl.dialects.builtin import FloatAttr
from xdsl.ir import SSAValue

from ....dialects import native
from ....dialects.index import at_most, product
from ....dialects.kernel import LoadOp, MapOp, ReduceOp

_KEEP_THE_SIGN = (
    *(arith.AddfOp, arith.MulfOp, arith.MinimumfOp, arith.MaximumfOp),
    *(arith.ExtFOp, arith.TruncFOp),
)


def is_never_negative(value: SSAValue) -> bool:
    pending, seen = [value], {value}
    while pending:
        if (premises := _premises(pending.pop())) is None:
            return False
        pending += [x for x in premises if x not in seen]
        seen.update(premises)
    return True


def _premises(value: SSAValue) -> Sequence[SSAValue] | None:
    """The values that must not be negative for this one not to be, or None if nothing shows it."""
    match op := value.owner:
        case ops.AbsFOp() | ops.ExpOp():
            return []
        case arith.ConstantOp():
            return [] if _is_floor(value) else None
        case arith.MaximumfOp() if any(map(_is_floor, op.operands)):
            return []
        case arith.SelectOp():
            return [op.lhs] if _replaces_what_is_low(op) else [op.lhs, op.rhs]
        case LoadOp() if isinstance(kernel := op.source.owner, MapOp):
            return kernel.yielded
        case ReduceOp(first=None) if at_most(1, product(op.extents)):
            return op.yielded
    return op.operands if isinstance(op, _KEEP_THE_SIGN) else None


def _is_floor(value: SSAValue) -> bool:
    match value.owner:
        case arith.ConstantOp(value=FloatAttr(value=number)):
            return number.data >= 0
    return False


def _replaces_what_is_low(select: arith.SelectOp) -> bool:
    """Whether it is `x < floor ? y : x`, for a constant floor of at least zero."""
    test = select.cond.owner
    return (
        isinstance(test, arith.CmpfOp)
        and native.PREDICATES[test.name][test.predicate.value.data] == "olt"
        and test.lhs is select.rhs
        and _is_floor(test.rhs)
    )
