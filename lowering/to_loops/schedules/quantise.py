"""The schedule for a kernel whose result is quantised, and the store of one such group.

for each row: its reductions, as of a norm
    for each group
        the formula, onto the stack
        rotate, and find the largest magnitude
        scale, round, and store the bytes, the scale and the offset
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Self

from xdsl.dialects import arith
from xdsl.dialects import math as ops
from xdsl.dialects.builtin import f32, i8, i32
from xdsl.ir import SSAValue

from ....dialects.index import Expr, ceil_div, product
from ....dialects.kernel import DotOp, MapOp, TensorOp
from ....dialects.tensor import LEAST_SCALE, TRAILER_WORDS, DType
from ...kernel.axes import Point, axes_behind, count_points, unflatten, usual_steps
from ...target.cpu import Target
from ..builder import LoopBuilder
from ..emitter import with_lanes
from ..tasks import Tasks
from .body import KernelScope
from .combiners import Combiner
from .function import KernelFunction
from .rows import ops_in
from .schedule import Schedule

# The numbers that are rotated together. LLVM splits them among a narrower target's vectors.
LANES = 16
# Adding this leaves a float's nearest integer in its low bits.
ROUNDER = 1.5 * 2**23
OPS_TO_QUANTISE = 16


@dataclass(frozen=True, kw_only=True)
class Quantise(Schedule):
    """A task is one row of groups."""

    name = "quantise"
    quantises = True

    @classmethod
    def applies_to(cls, kernel: TensorOp) -> bool:
        is_quantised = isinstance(kernel, MapOp) and kernel.result.type.dtype.is_quantised
        return is_quantised and kernel.product is None

    @classmethod
    def select(cls, kernel: TensorOp, target: Target, width: int | None) -> tuple[Self, str]:
        return cls(), "each group is quantised as soon as it is computed"

    def tasks(self, kernel: TensorOp, target: Target) -> Tasks:
        own = product(kernel.extents[-2:]) * (ops_in(kernel) + OPS_TO_QUANTISE)
        work = sum((usual_steps(x) * ops_in(x) for x in kernel.reductions), own)
        return Tasks((count_points(kernel.axes[:-2]),), ceil_div(work, target.lanes()))

    def emit(self, f: KernelFunction) -> None:
        b, (*rows, group, k) = f.b, f.kernel.axes
        *_, groups, length = f.kernel.extents
        floats = b.scratch(f32, length.evaluate({}), "group")
        with f.each_task() as (row,):
            body = f.at(unflatten(row, rows))
            for op in f.kernel.reductions:
                if axes_behind(op.result).isdisjoint([group, k]):
                    body.given(op.result, body[op.result])
            with b.loop(groups, "group") as n:
                for lanes in b.vectors(length, f.target.lanes(), f.group, unroll=f.group == 1):
                    value = body.at({group: n, k: lanes.position}, lanes)[f.kernel.yielded[0]]
                    b.store(value, floats, lanes.position, lanes)
                store_group(f, floats, Expr(), body.at({group: n}).point)


def store_group(f: KernelScope, floats: SSAValue, start: Expr, first: Point) -> None:
    """Quantises the group from `start` in `floats`, and stores it at its `first` point."""
    b, type = f.b, f.tensor.result.type
    length = type.shape[-1].evaluate({})
    vectors, words = length // LANES, length // 4 + TRAILER_WORDS
    place = b.let(f.result_offset(first) // length, ceil_div(type.elements, length)) * words

    def largest(n: Expr, so_far: Sequence[SSAValue]) -> list[SSAValue]:
        lanes = b.lanes(start + n * LANES, LANES, LANES)
        x = b.load(floats, lanes.position, lanes)
        if type.dtype is DType.q8h:
            b.store(x := _rotated(b, x), floats, lanes.position, lanes)
        # As integers, sizes compare in one instruction, and a NaN is the largest of them.
        size = b.apply(arith.BitcastOp, b.apply(ops.AbsFOp, x), result=i32)
        return [b.apply(arith.MaxSIOp, so_far[0], size)]

    zeros = b.constant(0, with_lanes(i32, LANES))
    bits = Combiner.of("max", i32).join_lanes(b, *b.fold(vectors, [zeros], largest, unroll=True))
    scale = b.at_least(b.mul(b.apply(arith.BitcastOp, bits, result=f32), 1 / 127), LEAST_SCALE)
    reciprocal = b.div(1, scale)

    def store(n: Expr, sums: Sequence[SSAValue]) -> list[SSAValue]:
        lanes = b.lanes(n * LANES, LANES, LANES)
        scaled = b.mul(b.load(floats, start + lanes.position, lanes), reciprocal)
        whole = b.apply(arith.BitcastOp, b.add(scaled, ROUNDER), result=i32)
        bytes = b.apply(arith.TruncIOp, whole, result=i8)
        b.store(bytes, f.output, 4 * place + lanes.position, lanes)
        return [b.add(sums[0], whole)]

    (sums,) = b.fold(vectors, [zeros], store, unroll=True)
    trailer = [b.apply(arith.BitcastOp, scale, result=i32)]
    if type.dtype is not DType.q7:  # the rounder's own bits overflow out of this product
        trailer.append(b.mul(Combiner.of("sum", i32).join_lanes(b, sums), -DotOp.BIAS))
    for n, word in enumerate(trailer):
        b.store(word, b.words(f.output), place + length // 4 + n)


def _rotated(b: LoopBuilder, x: SSAValue) -> SSAValue:
    """The rotation of lowering/kernel/precision/rotation.py, in two rounds.

    In each, a number is taken from half the sum of its four: neighbours, and then every fourth.
    """

    def with_partner(x: SSAValue, distance: int) -> SSAValue:
        return b.add(x, b.shuffle(x, x, [lane ^ distance for lane in range(LANES)]))

    for distance in (1, 4):
        sums = reduce(with_partner, [distance, 2 * distance], x)
        x = b.fma(sums, 0.5, b.apply(arith.NegfOp, x))
    return x
