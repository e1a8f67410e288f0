"""How reductions, scans and scatters join two values, and how long sums stay accurate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import arith, vector
from xdsl.dialects import math as ops
from xdsl.dialects.builtin import AnyFloat, IntegerType, f32, f64, i1
from xdsl.ir import Attribute, Operation, SSAValue

from ....dialects.index import Expr, at_most
from ....dialects.kernel import ReduceOp
from ..emitter import Emitter, element_type, lanes_of, with_lanes

# Adding n floats one after another loses up to n roundings. PyTorch sums in a tree.
LONGEST_PLAIN_CHAIN = 32


@dataclass(frozen=True)
class Combiner:
    op: type[Operation]
    across_lanes: vector.CombiningKindFlag
    identity: float

    @staticmethod
    def of(name: str, type: Attribute) -> "Combiner":
        kind = vector.CombiningKindFlag
        if isinstance(type, AnyFloat):
            return {
                "sum": Combiner(arith.AddfOp, kind.ADD, 0),
                "prod": Combiner(arith.MulfOp, kind.MUL, 1),
                "max": Combiner(arith.MaximumfOp, kind.MAXIMUMF, -math.inf),
                "min": Combiner(arith.MinimumfOp, kind.MINIMUMF, math.inf),
            }[name]
        if type == i1:
            either, both = Combiner(arith.OrIOp, kind.OR, 0), Combiner(arith.AndIOp, kind.AND, 1)
            return either if name in ("sum", "max") else both
        assert isinstance(type, IntegerType)
        half = 1 << (type.bitwidth - 1)
        return {
            "sum": Combiner(arith.AddiOp, kind.ADD, 0),
            "prod": Combiner(arith.MuliOp, kind.MUL, 1),
            "max": Combiner(arith.MaxSIOp, kind.MAXSI, -half),
            "min": Combiner(arith.MinSIOp, kind.MINSI, half - 1),
        }[name]

    def join(self, b: Emitter, so_far: SSAValue, value: SSAValue) -> SSAValue:
        """Combines two values. Of two zeros an extreme keeps the first, which halves its cost."""
        extreme = {arith.MaximumfOp: b.at_least, arith.MinimumfOp: b.at_most}.get(self.op)
        if extreme is None:
            return b.apply(self.op, so_far, value)
        return b.select(b.compare("uno", value, value), value, extreme(so_far, value))

    def join_lanes(self, b: Emitter, value: SSAValue) -> SSAValue:
        if not lanes_of(value):
            return value
        kind = {"kind": vector.CombiningKindAttr(self.across_lanes)}
        joined = vector.ReductionOp.create(
            operands=[value], result_types=[element_type(value)], properties=kind
        )
        return b.emit(joined).dest


def log_add_exp(b: Emitter, x: SSAValue, y: SSAValue) -> SSAValue:
    high, low = b.apply(arith.MaximumfOp, x, y), b.apply(arith.MinimumfOp, x, y)
    gap = b.select(b.compare("oeq", low, high), 0, b.sub(low, high))  # inf - inf would be NaN
    return b.add(high, b.apply(ops.Log1pOp, b.apply(ops.ExpOp, gap)))


class Accumulator:
    """The running state of a reduction that takes `steps` values in each lane.

    A long float32 sum is kept in float64. A long float64 sum keeps its rounding errors beside it.
    """

    def __init__(self, b: Emitter, op: ReduceOp, steps: Expr) -> None:
        name, type = op.combiner.data, op.result.type
        self.b, self.type, self.combiner = b, type, Combiner.of(name, type)
        is_long_sum = name == "sum" and op.first is None and not at_most(steps, LONGEST_PLAIN_CHAIN)
        self.widens, self.compensates = is_long_sum and type == f32, is_long_sum and type == f64

    def start(self, lanes: int) -> list[SSAValue]:
        type = with_lanes(f64 if self.widens else self.type, lanes)
        return [self.b.constant(self.combiner.identity, type)] * (1 + self.compensates)

    def include(
        self, state: Sequence[SSAValue], value: SSAValue, mask: SSAValue | None = None
    ) -> list[SSAValue]:
        b = self.b
        if mask is not None:
            value = b.select(mask, value, self.combiner.identity)
        if self.widens:
            value = b.apply(arith.ExtFOp, value, result=f64)
        total = self.combiner.join(b, state[0], value)
        if not self.compensates:
            return [total]
        added = b.sub(total, state[0])
        lost = b.add(b.sub(state[0], b.sub(total, added)), b.sub(value, added))
        return [total, b.add(state[1], lost)]

    def finish(self, state: Sequence[SSAValue], across_lanes: bool) -> SSAValue:
        b, total = self.b, state[0]
        if self.compensates:  # after an infinity, the errors are NaN
            total = b.select(b.compare("ord", state[1], state[1]), b.add(total, state[1]), total)
        if across_lanes:
            total = self.combiner.join_lanes(b, total)
        return b.apply(arith.TruncFOp, total, result=f32) if self.widens else total
