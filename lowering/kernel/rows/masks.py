"""Finds the masks in a kernel: the guards that discard a value, and bounds on attention's scores.

A mask must be early: known before any product is computed, so that it can decide which rows are.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from xdsl.dialects import arith
from xdsl.dialects import math as ops
from xdsl.dialects.builtin import AnyFloat
from xdsl.ir import Operation, SSAValue

from ....dialects.graph import FuncOp
from ....dialects.kernel import AttentionOp, KernelOp, LoadOp, ProductOp, YieldOp
from ....dialects.tensor import DType
from ...to_kernel.scalar import Scalar
from ..slicing import Replay, backward_slice, free_values, may_move

# A bound on each product of a query and a key, and on whatever else goes into a score.
MODERATE = 1e30
# The exponential of a difference this large is 0, also in float64.
NEGLIGIBLE = 1000
_RISING = arith.ExtFOp, arith.TruncFOp, ops.TanhOp

Interval: TypeAlias = tuple[Scalar, Scalar]


class Early:
    """The tensors that no product goes into, and the values in a body that depend on no others."""

    def __init__(self, function: FuncOp) -> None:
        self.tensors = set[SSAValue](function.block.args)
        self.from_inputs = set(self.tensors)
        """Those of them that differ from call to call."""
        for op in function.block.ops:
            sources = free_values(op)
            has_product = isinstance(op, KernelOp) and op.product is not None
            if not has_product and self.tensors.issuperset(sources) and may_move(op):
                self.tensors.update(op.results)
                self.from_inputs.update(
                    op.results if self.from_inputs.intersection(sources) else ()
                )

    def __contains__(self, value: SSAValue) -> bool:
        return not any(
            isinstance(op, ProductOp) or (isinstance(op, LoadOp) and op.source not in self.tensors)
            for outer in backward_slice(value)
            for op in outer.walk()
        )


@dataclass(frozen=True)
class Guard:
    """A select, or a multiplication, in which an early `mask` decides whether an operand counts."""

    op: arith.SelectOp | arith.MulfOp
    operand: int
    mask: SSAValue

    @staticmethod
    def all_in(kernel: KernelOp, early: Early) -> Iterator[Guard]:
        for op in kernel.walk():
            if isinstance(op, arith.SelectOp) and op.cond in early:
                yield from (Guard(op, operand, op.cond) for operand in (1, 2))
            elif isinstance(op, arith.MulfOp):
                yield from (Guard(op, 1 - n, x) for n, x in enumerate(op.operands) if x in early)

    @property
    def value(self) -> SSAValue:
        return self.op.operands[self.operand]

    def passes(self, mask: Scalar) -> Scalar:
        """Whether the operand counts, for this value of the mask."""
        return mask.compare("eq" if self.operand == 2 else "ne", 0)

    def covers(self, value: SSAValue) -> bool:
        """Whether `value` reaches its kernel's result only through the guarded operand."""
        reached = list(seen := {value: None})
        for use in (use for current in reached for use in current.uses):
            user: Operation | None = use.operation
            if user is self.op and use.index == self.operand:
                continue
            if isinstance(user, YieldOp) and isinstance(user := user.parent_op(), KernelOp):
                return False
            assert user is not None
            if (result := user.results[0]) not in seen:
                seen[result] = None
                reached.append(result)
        return True


class Score:
    """An attention's score, as early terms and as others of which only a bound is known."""

    def __init__(self, attention: AttentionOp, early: Early) -> None:
        self.value = attention.yielded[0]
        self.terms: dict[SSAValue, None] = {}
        """The early values that it is made from."""
        self.is_bounded = True
        """Whether each op on the way to the score maps intervals to intervals."""
        pending = [self.value]
        for value in pending:
            if value in early:
                self.terms[value] = None
            elif not isinstance(op := value.owner, LoadOp | ProductOp):
                assert isinstance(op, Operation)
                self.is_bounded &= isinstance(value.type, AnyFloat) and _is_monotone(op, early)
                pending += [x for x in op.operands if x not in pending]

    def bounds(self, replay: Replay) -> Interval:
        """The least and the greatest score at the point of `replay`. NaN if that is unknown."""
        known: dict[SSAValue, Interval] = {x: (replay[x], replay[x]) for x in self.terms}

        def of(value: SSAValue) -> Interval:
            if value not in known:
                op = value.owner
                assert isinstance(op, Operation)
                if isinstance(op, LoadOp | ProductOp):
                    most = replay.b.scalar(MODERATE, DType.of_scalar(value.type))
                    known[value] = -most, most
                else:
                    known[value] = _apply(replay, op, list(map(of, op.operands)))
            return known[value]

        return of(self.value)


def is_hidden(greatest: Scalar, floor: Scalar) -> Scalar:
    """Whether a key has the weight 0, given its greatest score and the least of the best key's."""
    return greatest.equals(-math.inf) | (greatest < floor - NEGLIGIBLE)


def _is_monotone(op: Operation, early: Early) -> bool:
    match op:
        case arith.SelectOp():
            return op.cond in early
        case arith.DivfOp():
            return op.rhs in early
        case arith.MulfOp():
            return op.lhs in early or op.rhs in early
    return isinstance(op, (arith.AddfOp, arith.SubfOp, *_RISING))


def _apply(replay: Replay, op: Operation, operands: list[Interval]) -> Interval:
    """The bounds on the result of `op`. Rounding keeps the order of numbers, so they are exact."""
    if isinstance(op, arith.SubfOp):
        operands[1] = operands[1][1], operands[1][0]
    low, high = (replay.applied(op, ends) for ends in zip(*operands, strict=True))
    if isinstance(op, arith.MulfOp | arith.DivfOp):  # by a number that may be negative
        return low.minimum(high), low.maximum(high)
    return low, high
