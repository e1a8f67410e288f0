"""Emits a kernel's formula at one point of its axes, or at a vector of points."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from xdsl.dialects import arith
from xdsl.dialects.builtin import FloatAttr, IntegerAttr, i1, i64
from xdsl.ir import Operation, SSAValue

from ....dialects import index
from ....dialects.index import Expr, Index, Shape, at_most, ceil_div, flatten, product
from ....dialects.kernel import (
    BandsOp,
    IndexingOp,
    IndexOp,
    KernelOp,
    LoadOp,
    LoopOp,
    PositionOp,
    ReduceOp,
    ScatterOp,
    TensorOp,
)
from ....dialects.tensor import TensorType
from ...kernel import axes
from ...target.cpu import Target
from ..builder import INDEX, Lanes, LoopBuilder
from ..emitter import lanes_of
from ..math.expansion import is_polynomial
from .combiners import Accumulator, Combiner

# An instruction takes about four cycles. So a reduction, or a polynomial, in which each waits for
# the one before, works on this many vectors at once.
VECTORS_IN_FLIGHT = 4


@dataclass(frozen=True)
class KernelScope:
    """A kernel, with the values that its tensors and its outer axes have in some function."""

    kernel: KernelOp
    b: LoopBuilder
    buffers: Mapping[SSAValue, SSAValue]
    """The buffer parameter for each input tensor."""
    output: SSAValue
    target: Target
    band: Mapping[SSAValue, Expr] = field(default_factory=dict)
    """Inside kernel.bands, the index of each of its axes."""
    start: Index = 0
    """The offset in the output at which the last map of kernel.bands starts."""

    @property
    def tensor(self) -> TensorOp:
        """The kernel, where it is known to compute a tensor."""
        assert isinstance(self.kernel, TensorOp)
        return self.kernel

    @property
    def group(self) -> int:
        """How many vectors of results to compute at once. Short formulas overlap by themselves."""
        has_polynomial = any(map(is_polynomial, self.kernel.block.ops))
        return VECTORS_IN_FLIGHT if has_polynomial else 1

    def result_offset(self, point: Mapping[SSAValue, Expr]) -> Expr:
        return self.start + result_offset(self.tensor, point)

    def at(self, point: Mapping[SSAValue, Expr], lanes: Lanes | None = None) -> Body:
        return Body(self, {**dict.fromkeys(self.kernel.axes, Expr()), **self.band, **point}, lanes)


@dataclass
class Body:
    """A kernel's body at one point. It emits each value on first use, a vector if lanes differ."""

    scope: KernelScope
    point: dict[SSAValue, Expr]
    lanes: Lanes | None
    values: dict[SSAValue, SSAValue] = field(default_factory=dict)

    def at(self, point: Mapping[SSAValue, Expr], lanes: Lanes | None = None) -> Body:
        """The body at a point of an inner loop, which reuses the values emitted so far."""
        return Body(self.scope, self.point | dict(point), lanes or self.lanes, dict(self.values))

    def given(self, value: SSAValue, emitted: SSAValue) -> Body:
        self.values[value] = emitted
        return self

    def given_as_stored(self, load: LoadOp, value: SSAValue) -> SSAValue:
        """Takes the value of a load as it was read from a buffer, where a bool is a byte."""
        is_bool = load.result.type == i1
        self.values[load.result] = self.scope.b.compare("ne", value, 0) if is_bool else value
        return self.values[load.result]

    def __getitem__(self, value: SSAValue) -> SSAValue:
        pending = [value]  # no recursion: joining a thousand tensors is a chain of a thousand ops
        while pending:
            current = pending.pop()
            if current in self.values:
                continue
            assert isinstance(current.owner, Operation)
            operands = () if isinstance(current.owner, IndexingOp) else current.owner.operands
            if chosen := self._chosen_by(current.owner):
                operands = [chosen]
            if missing := [operand for operand in operands if operand not in self.values]:
                pending += [current, *reversed(missing)]
            elif chosen:
                self.values[current] = self.values[chosen]
            else:
                with self.scope.b.on_behalf_of(current.owner):
                    self.values[current] = self._emit(current.owner)
        return self.values[value]

    def _chosen_by(self, op: Operation) -> SSAValue | None:
        """The operand that a select on indices is known to choose, as in a piece of a row."""
        if isinstance(op, arith.SelectOp) and (sides := axes.compared_indices(op.cond, self.point)):
            position, limit = sides
            if at_most(position + 1, limit):
                return op.lhs
            if at_most(limit, position):
                return op.rhs
        return None

    def store_result(self) -> None:
        value = self[self.scope.kernel.yielded[-1]]
        self.scope.b.store(value, *self.place_of(None), self.lanes)

    def place_of(self, load: LoadOp | None) -> tuple[SSAValue, Expr]:
        """The buffer and the offset of a load, or else of the result."""
        f = self.scope
        if load is not None:
            return f.buffers[load.source], flatten(self._index(load), load.source_type.shape)
        if not isinstance(f.kernel, ScatterOp) or f.kernel.mode.data == "distinct":
            return f.output, f.result_offset(self.point)
        if isinstance(place := f.kernel.yielded[0].owner, IndexOp):
            return f.output, self._index(place)[0]
        offset = f.b.apply(arith.IndexCastOp, self[f.kernel.yielded[0]], result=INDEX)
        return f.output, f.b.bind(offset, f.kernel.result.type.elements)

    def load(self, op: LoadOp, index: Shape) -> SSAValue:
        b, buffer, shape = self.scope.b, self.scope.buffers[op.source], op.source_type.shape
        if unproved := op.unproved(index):
            return b.load_padded(buffer, index, shape, unproved, self.lanes)
        return b.load(buffer, flatten(index, shape), self.lanes)

    def _emit(self, op: Operation) -> SSAValue:
        b = self.scope.b
        match op:
            case arith.ConstantOp(value=FloatAttr(value=number) | IntegerAttr(value=number)):
                return b.constant(number.data, op.result.type)
            case LoadOp():
                return self.given_as_stored(op, self.load(op, tuple(self._index(op))))
            case IndexOp():
                return b.apply(arith.IndexCastOp, b.index(self._index(op)[0]), result=i64)
            case PositionOp():
                position = b.apply(arith.IndexCastOp, self[op.value], result=INDEX)
                return b.apply(arith.MinUIOp, position, b.index(op.extent - 1))
            case ReduceOp():
                return self._reduce(op)
            case _:
                operands = [self[operand] for operand in op.operands]
                choices = {n: x for n, x in op.properties.items() if n in ("predicate", "function")}
                return b.apply(type(op), *operands, result=op.results[0].type, **choices)

    def _index(self, op: LoadOp | IndexOp) -> Sequence[Expr]:
        gathered = {
            axis: self.scope.b.bind(self[axis], axis.owner.extent)
            for axis in op.axis_operands
            if isinstance(axis.owner, PositionOp)
        }
        return op.index(self.point | gathered)

    def _reduce(self, op: ReduceOp) -> SSAValue:
        if self.lanes is None:
            return self._reduce_across_lanes(op)
        return self._reduce_in_each_lane(op, self.lanes.width)

    def _segment_length(self, op: ReduceOp) -> Expr | None:
        """The steps of a segmented reduction, in the lane that has the most."""
        if op.first is None:
            return None
        b, (extent,) = self.scope.b, op.extents
        longest = Combiner.of("max", i64).join_lanes(b, self[op.first])
        steps = b.apply(arith.IndexCastOp, b.apply(arith.MaxSIOp, longest, 0), result=INDEX)
        return b.bind(b.apply(arith.MinSIOp, steps, b.index(extent)), extent + 1)

    def _reduce_in_each_lane(self, op: ReduceOp, width: int) -> SSAValue:
        b, length = self.scope.b, self._segment_length(op)
        total = Accumulator(b, op, product(op.extents))

        def step(k: Expr, state: Sequence[SSAValue]) -> list[SSAValue]:
            is_counted = None
            if op.first is not None and lanes_of(lengths := self[op.first]):
                done = b.apply(arith.IndexCastOp, b.index(k), result=i64)
                is_counted = b.compare("slt", done, lengths)
            value = self.at(axes.unflatten(k, op.axes))[op.yielded[0]]
            return total.include(state, value, is_counted)

        state = b.fold(length or product(op.extents), total.start(width), step)
        return total.finish(state, across_lanes=False)

    def _reduce_across_lanes(self, op: ReduceOp) -> SSAValue:
        b, element, width = self.scope.b, op.yielded[0], self.scope.target.lanes()
        outer, inner = split_for_vectors(op, list(op.axes))
        count = self._segment_length(op) or axes.count_points(inner)
        if at_most(2 * VECTORS_IN_FLIGHT * width, count):
            width *= VECTORS_IN_FLIGHT
        whole, rest = divmod(count, width)
        total = Accumulator(b, op, axes.count_points(outer) * ceil_div(count, width))

        def sweep(position: Expr, state: Sequence[SSAValue]) -> Sequence[SSAValue]:
            def step(state: Sequence[SSAValue], first: Expr, present: Index) -> list[SSAValue]:
                lanes = b.lanes(first, width, present)
                point = axes.unflatten(position, outer) | axes.unflatten(lanes.position, inner)
                return total.include(state, self.at(point, lanes)[element], lanes.mask)

            state = b.fold(whole, state, lambda v, state: step(state, v * width, width))
            return b.fold(
                ceil_div(rest, width), state, lambda _, state: step(state, whole * width, rest)
            )

        state = b.fold(axes.count_points(outer), total.start(width), sweep)
        return total.finish(state, across_lanes=True)


def stored_type(kernel: TensorOp) -> TensorType:
    """The type of the tensor that a kernel stores into. A band's last map stores into the whole."""
    bands = kernel.parent_op()
    if isinstance(bands, BandsOp) and bands.yielded[1] is kernel.result:
        return bands.result.type
    return kernel.result.type


def result_offset(kernel: TensorOp, point: Mapping[SSAValue, Expr]) -> Expr:
    if isinstance(kernel, ScatterOp):
        position = kernel.yielded[0].owner
        assert isinstance(position, IndexOp)
        return position.index(point)[0]
    return flatten([point[axis] for axis in kernel.axes], stored_type(kernel).shape)


def split_for_vectors(
    loop: LoopOp, candidates: list[SSAValue]
) -> tuple[list[SSAValue], list[SSAValue]]:
    """Split axes into outer ones, and the longest tail that all accesses walk as one loop.

    For a kernel, the store of its result is one of them.
    """
    names = axes.Axes()
    offsets = [names.offset(op) for op in loop.walk() if isinstance(op, LoadOp)]
    offsets += [op.index(names)[0] for op in loop.walk() if isinstance(op, IndexOp)]
    if isinstance(loop, TensorOp):
        offsets.append(result_offset(loop, names))

    def continues(outer: SSAValue, tail: list[SSAValue], offset: Expr) -> bool:
        if (step := offset.stride(names[tail[0]])) is not None:
            return offset.stride(names[outer]) == step * axes.extent_of(tail[0])
        # A clamp of the joint position, as when a concatenation is reshaped, stays a single one.
        joint = axes.unflatten(
            index.axis("joint", axes.count_points([outer, *tail])), [outer, *tail]
        )
        merged = offset.substitute({names[x].variables[0]: at for x, at in joint.items()})
        return merged.calls <= offset.calls

    outer = [axis for axis in candidates if axes.extent_of(axis) != 1]
    tail = [outer.pop()] if outer else []
    while outer and all(continues(outer[-1], tail, offset) for offset in offsets):
        tail.insert(0, outer.pop())
    return [axis for axis in candidates if axis not in tail], tail
