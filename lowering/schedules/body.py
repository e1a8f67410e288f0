"""Emits a kernel's formula at one point of its axes, or at a vector of points."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from xdsl.dialects import arith, vector
from xdsl.dialects.builtin import AnyFloat, FloatAttr, IntegerAttr, IntegerType, i1, i64
from xdsl.ir import Attribute, Operation, SSAValue

from ...dialects.index import Expr, at_most, ceil_div, flatten, product
from ...dialects.kernel import (
    IndexingOp,
    IndexOp,
    KernelOp,
    LoadOp,
    LoopOp,
    MapOp,
    PositionOp,
    ReduceOp,
)
from .. import axes
from ..emitter import with_lanes
from ..loop_builder import INDEX, Lanes, LoopBuilder
from ..target import Target
from ..vector_math import EXPANSIONS

# An instruction takes about four cycles. So a reduction, or a polynomial, in which each waits for
# the one before, works on this many vectors at once.
VECTORS_IN_FLIGHT = 4


@dataclass(frozen=True)
class KernelFunction:
    """A kernel, and the function that its schedule fills in."""

    kernel: KernelOp
    b: LoopBuilder
    buffers: Mapping[SSAValue, SSAValue]
    """The parameter for each tensor."""
    output: SSAValue
    target: Target

    @property
    def group(self) -> int:
        """How many vectors of results to compute at once. Short formulas overlap by themselves."""
        has_polynomial = any(type(op) in EXPANSIONS for op in self.kernel.block.ops)
        return VECTORS_IN_FLIGHT if has_polynomial else 1

    def at(self, point: Mapping[SSAValue, Expr], lanes: Lanes | None = None) -> Body:
        return Body(self, dict.fromkeys(self.kernel.axes, Expr()) | dict(point), lanes)


@dataclass
class Body:
    """Emits each value when it is first asked for. It is a vector only if it varies by lane."""

    function: KernelFunction
    point: dict[SSAValue, Expr]
    lanes: Lanes | None
    values: dict[SSAValue, SSAValue] = field(default_factory=dict)

    def at(self, point: Mapping[SSAValue, Expr], lanes: Lanes | None = None) -> Body:
        """The body in an inner loop. It reuses what has been emitted so far."""
        return Body(self.function, self.point | dict(point), lanes or self.lanes, dict(self.values))

    def given(self, value: SSAValue, emitted: SSAValue) -> Body:
        self.values[value] = emitted
        return self

    def __getitem__(self, value: SSAValue) -> SSAValue:
        pending = [value]  # no recursion: joining a thousand tensors is a chain of a thousand ops
        while pending:
            current = pending.pop()
            if current in self.values:
                continue
            assert isinstance(current.owner, Operation)
            operands = () if isinstance(current.owner, IndexingOp) else current.owner.operands
            if missing := [operand for operand in operands if operand not in self.values]:
                pending += [current, *reversed(missing)]
            else:
                self.values[current] = self._emit(current.owner)
        return self.values[value]

    def store_result(self) -> None:
        b, kernel = self.function.b, self.function.kernel
        value = self[kernel.yielded[0]]
        offset = flatten([self.point[axis] for axis in kernel.axes], kernel.extents)
        b.store(value, self.function.output, offset, self.lanes)

    def _emit(self, op: Operation) -> SSAValue:
        b = self.function.b
        match op:
            case arith.ConstantOp(value=FloatAttr(value=number) | IntegerAttr(value=number)):
                return b.constant(number.data, op.result.type)
            case LoadOp():
                offset = flatten(self._index(op), op.source_type.shape)
                value = b.load(self.function.buffers[op.source], offset, self.lanes)
                return b.compare("ne", value, 0) if op.result.type == i1 else value
            case IndexOp():
                return b.apply(arith.IndexCastOp, b.index(self._index(op)[0]), result=i64)
            case PositionOp():
                position = b.apply(arith.IndexCastOp, self[op.value], result=INDEX)
                return b.apply(arith.MinUIOp, position, b.index(op.extent - 1))
            case ReduceOp():
                return self._reduce(op)
            case _:
                operands = [self[operand] for operand in op.operands]
                predicate = op.properties.get("predicate")
                return b.apply(type(op), *operands, result=op.results[0].type, predicate=predicate)

    def _index(self, op: LoadOp | IndexOp) -> Sequence[Expr]:
        gathered = {
            axis: self.function.b.bind(self[axis], axis.owner.extent)
            for axis in op.axis_operands
            if isinstance(axis.owner, PositionOp)
        }
        return op.index(self.point | gathered)

    def _reduce(self, op: ReduceOp) -> SSAValue:
        b, type = self.function.b, op.result.type
        combine, kind, identity = _combiner(op.combiner.data, type)

        def include(total: SSAValue, inner: Body) -> SSAValue:
            return b.apply(combine, total, inner[op.yielded[0]])

        if self.lanes is not None:  # the lanes are taken, so each runs a reduction of its own
            start = b.constant(identity, with_lanes(type, self.lanes.width))
            return b.fold(
                product(op.extents),
                [start],
                lambda k, total: [include(total[0], self.at(axes.unflatten(k, op.axes)))],
            )[0]

        outer, inner = split_for_vectors(op, list(op.axes))
        count, width = axes.count_points(inner), self.function.target.lanes()
        if at_most(2 * VECTORS_IN_FLIGHT * width, count):
            width *= VECTORS_IN_FLIGHT
        whole, rest = divmod(count, width)

        def sweep(position: Expr, totals: Sequence[SSAValue]) -> Sequence[SSAValue]:
            def step(total: SSAValue, first: Expr, present: Expr | int) -> list[SSAValue]:
                lanes = b.lanes(first, width, present)
                point = axes.unflatten(position, outer) | axes.unflatten(lanes.position, inner)
                updated = include(total, self.at(point, lanes))
                return [updated if lanes.mask is None else b.select(lanes.mask, updated, total)]

            totals = b.fold(whole, totals, lambda v, total: step(total[0], v * width, width))
            return b.fold(
                ceil_div(rest, width), totals, lambda _, total: step(total[0], whole * width, rest)
            )

        start = b.constant(identity, with_lanes(type, width))
        (partial,) = b.fold(axes.count_points(outer), [start], sweep)
        properties = {"kind": vector.CombiningKindAttr(kind)}
        across = vector.ReductionOp.create(
            operands=[partial], result_types=[type], properties=properties
        )
        return b.emit(across).dest


def _combiner(
    name: str, type: Attribute
) -> tuple[type[Operation], vector.CombiningKindFlag, float]:
    """The op that joins two values, the kind that joins a vector's lanes, and their identity."""
    kind = vector.CombiningKindFlag
    if isinstance(type, AnyFloat):
        return {
            "sum": (arith.AddfOp, kind.ADD, 0),
            "prod": (arith.MulfOp, kind.MUL, 1),
            "max": (arith.MaximumfOp, kind.MAXIMUMF, -math.inf),
            "min": (arith.MinimumfOp, kind.MINIMUMF, math.inf),
        }[name]
    assert isinstance(type, IntegerType)
    half = 1 << (type.bitwidth - 1)
    return {
        "sum": (arith.AddiOp, kind.ADD, 0),
        "prod": (arith.MuliOp, kind.MUL, 1),
        "max": (arith.MaxSIOp, kind.MAXSI, -half),
        "min": (arith.MinSIOp, kind.MINSI, half - 1),
    }[name]


def split_for_vectors(
    loop: LoopOp, candidates: list[SSAValue]
) -> tuple[list[SSAValue], list[SSAValue]]:
    """Split axes into outer ones, and the longest tail that all accesses walk as one loop."""
    names = axes.Axes()
    offsets = [names.offset(op) for op in loop.walk() if isinstance(op, LoadOp)]
    offsets += [op.index(names)[0] for op in loop.walk() if isinstance(op, IndexOp)]
    if isinstance(loop, MapOp):
        offsets.append(flatten([names[axis] for axis in loop.axes], loop.extents))

    def continues(outer: SSAValue, inner: SSAValue, offset: Expr) -> bool:
        step = offset.stride(names[inner])
        return step is not None and offset.stride(names[outer]) == step * axes.extent_of(inner)

    outer = [axis for axis in candidates if axes.extent_of(axis) != 1]
    tail = [outer.pop()] if outer else []
    while outer and all(continues(outer[-1], tail[0], offset) for offset in offsets):
        tail.insert(0, outer.pop())
    return [axis for axis in candidates if axis not in tail], tail
