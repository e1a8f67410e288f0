"""The schedule for a convolution in which each channel reads only itself, or a narrow group.

    for each task: one strip of a row of pixels, with all channels unless threads would be idle
        for each vector of channels, or for a few if the epilogue is long
            for each row of the window that meets the image: multiply it into the strip
            for each pixel of the strip: epilogue and store

The pixels of a strip share the weights, and most of their inputs, in registers. A vector may
span several groups. Each lane then gets its own group's inputs by a shuffle, so groups never mix.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product as pairs
from typing import Self

import numpy as np
from xdsl.dialects.builtin import VectorType
from xdsl.ir import SSAValue

from .....dialects.index import Expr, Shape, ceil_div, minimum
from .....dialects.index import axis as variable
from .....dialects.kernel import ContractOp, TensorOp
from ....kernel.axes import (
    Axes,
    Point,
    ProductAxes,
    count_points,
    extent_of,
    is_depthwise,
    unflatten,
)
from ....target.cpu import Target
from ...builder import Lanes
from ...tasks import TASKS_PER_THREAD, Tasks, task_size
from ..errors import require
from ..function import KernelFunction
from ..schedule import Packing, Schedule
from ..tiles import block_length

# A shorter strip would load its inputs for too few pixels.
SHORTEST_STRIP = 8
# A row of the window up to this length is unrolled.
LONGEST_UNROLLED = 11


@dataclass(frozen=True, kw_only=True)
class Depthwise(Schedule):
    name = "depthwise"

    strip: int
    """The number of pixels whose sums are in registers together."""
    tasks_per_thread: int = TASKS_PER_THREAD

    @classmethod
    def applies_to(cls, kernel: TensorOp) -> bool:
        return is_depthwise(kernel)

    @classmethod
    def select(cls, kernel: TensorOp, target: Target, width: int | None) -> tuple[Self, str]:
        """Chooses the strip. All strips have one length, so for a dynamic row it is one pixel."""
        length = count_points(ProductAxes.of(kernel).rows[-1:])
        if not length.constant:
            return cls(strip=1), "each channel has its own window, and a row may be a single pixel"
        enough = max(math.ceil(target.machine.latency / target.cycles()), SHORTEST_STRIP)
        strip = ceil_div(length, ceil_div(length, enough)).evaluate({})
        why = f"each channel has its own window, and {enough} sums keep the multipliers busy"
        return cls(strip=strip), why

    def check(self, kernel: TensorOp, target: Target) -> None:
        length = count_points(ProductAxes.of(kernel).rows[-1:])
        most = min(length.constant or 1, target.vector_registers - 2)
        require(self.strip <= most, f"a strip must fit in a row and in registers: at most {most}")

    def packing(self, kernel: TensorOp, target: Target) -> Packing:
        roles = ProductAxes.of(kernel)  # its vectors run over the channels
        return Packing(ProductAxes([], roles.rows, roles.batch), _lanes_of(kernel, target))

    def tasks(self, kernel: TensorOp, target: Target) -> Tasks:
        assert kernel.convolution is not None
        grid, vectors, each = self._split(kernel, target)
        cycles = self.strip * each * count_points(kernel.convolution.axes)
        return Tasks((ceil_div(vectors, each), *grid), cycles)

    def emit(self, f: KernelFunction) -> None:
        assert f.kernel.convolution is not None
        _Loops(f, f.kernel.convolution, self.strip).emit(self._split(f.tensor, f.target)[2])

    def _split(self, kernel: TensorOp, target: Target) -> tuple[Shape, Expr, Expr]:
        """The grid of (rows, strips), the number of channel vectors, and how many a task takes."""
        roles = ProductAxes.of(kernel)
        rows, length = count_points(roles.rows[:-1]), count_points(roles.rows[-1:])
        strips = ceil_div(length, self.strip)
        vectors = ceil_div(count_points(roles.batch), _lanes_of(kernel, target))
        each = task_size(rows * strips * vectors, vectors, self.tasks_per_thread)
        return (rows, strips), vectors, each


def _lanes_of(kernel: TensorOp, target: Target) -> int:
    assert kernel.convolution is not None
    return target.lanes(kernel.convolution.rhs.source_type.dtype)


class _Loops:
    def __init__(self, f: KernelFunction, contract: ContractOp, strip: int) -> None:
        self.f, self.b, self.contract, self.strip = f, f.b, contract, strip
        roles = ProductAxes.of(f.kernel)
        self.channels, self.outer, self.along = roles.batch, roles.rows[:-1], roles.rows[-1:]
        self.lanes = _lanes_of(f.tensor, f.target)
        self.sums = f.b.scratch(contract.result.type, strip * f.group * self.lanes, "sums")

        taps = list(contract.axes[:-1])
        is_short = 0 < (extent_of(taps[-1]).constant or 0) <= LONGEST_UNROLLED
        self.unrolled = taps[-1:] if is_short else []
        self.shuffles = self._shuffles()
        rolled = contract.axes if self.shuffles is None else taps
        self.rolled = [axis for axis in rolled if axis not in self.unrolled]

    def _shuffles(self) -> np.ndarray | None:
        """For each member of a group and each lane, which of a run of channels the lane reads.

        It is None where the lanes read a plain vector, or all one channel, or in no such pattern.
        """
        axes, lhs, member = Axes(), self.contract.lhs, self.contract.axes[-1]
        vector, lane = variable("vector", count_points(self.channels)), variable("lane", self.lanes)
        k, members = axes[member], extent_of(member).constant

        def index_at(lane: Expr, k: Expr) -> Shape:
            point = {x: axes[x] for x in lhs.axes} | {member: k}
            return lhs.index(point | unflatten(vector * self.lanes + lane, self.channels))

        (*pixel, channel), (*first_pixel, first) = index_at(lane, k), index_at(Expr(), Expr())
        shift, own = channel - first, (*k.variables, *lane.variables)
        if pixel != first_pixel or shift.stride(lane) in (0, 1) or set(shift.variables) - set(own):
            return None
        if not members or count_points(self.channels).constant is None:
            return None
        grids = np.indices((members, self.lanes))
        shuffles = shift.evaluate(dict(zip(own, grids[-len(own) :], strict=True)))
        is_a_run = shuffles.min() == 0 and shuffles.max() < members * self.lanes
        return shuffles if is_a_run else None

    def emit(self, task_vectors: Expr) -> None:
        b, n, channels = self.b, self.lanes, count_points(self.channels)
        whole, rest = divmod(channels, n)
        with self.f.each_task() as (task, row, strip):
            spare = count_points(self.along) - self.strip  # the last strip overlaps the one before
            first = b.let(minimum(strip * self.strip, spare), spare + 1)
            start = b.let(task * task_vectors, whole + 1)

            if whole != 0:
                count, group = minimum(whole - start, task_vectors), self.f.group
                with b.loop(ceil_div(count, group), "group") as g:
                    vectors, begin = block_length(count, g, group), start + g * group
                    with b.loop(vectors, "vector") as v:
                        self._strip(row, first, b.let(begin + v, whole) * n, Expr.of(n), v)
                    self._finish(row, first, b.let(begin, whole) * n, vectors * n)
            if rest != 0:
                is_last = minimum(rest, start + task_vectors - whole)
                with b.when(b.compare("sgt", b.index(is_last), 0)):
                    self._strip(row, first, whole * n, rest, Expr())
                    self._finish(row, first, whole * n, rest)

    def _strip(self, row: Expr, first: Expr, channel: Expr, present: Expr, slot: Expr) -> None:
        """Sums one vector of channels, into its `slot` among a group's."""
        b, lanes = self.b, self.b.lanes(channel, self.lanes, present)
        point = unflatten(row, self.outer) | unflatten(lanes.position, self.channels)
        shuffles = None if self.shuffles is None else self.shuffles[:, : present.evaluate({})]
        zeros = [b.constant(0, VectorType(self.contract.result.type, [self.lanes]))] * self.strip

        def add_row(k: Expr, sums: Sequence[SSAValue]) -> Sequence[SSAValue]:
            return self._row(point | unflatten(k, self.rolled), first, lanes, shuffles, sums)

        totals = b.fold(count_points(self.rolled), zeros, add_row, "tap")
        whole = b.lanes(slot * self.lanes, self.lanes, self.lanes)
        for pixel, total in enumerate(totals):
            b.store(total, self.sums, pixel * self.f.group * self.lanes + whole.position, whole)

    def _finish(self, row: Expr, first: Expr, channel: Expr, channels: Expr) -> None:
        b, group = self.b, self.f.group
        with b.loop(self.strip, "pixel", unroll=group == 1) as pixel:
            point = unflatten(row, self.outer) | unflatten(first + pixel, self.along)
            for v in b.vectors(channels, self.lanes, group):
                total = b.load(self.sums, pixel * group * self.lanes + v.position, v)
                body = self.f.at(point | unflatten(channel + v.position, self.channels), v)
                body.given(self.contract.result, total).store_result()

    def _row(
        self,
        point: Point,
        first: Expr,
        lanes: Lanes,
        shuffles: np.ndarray | None,
        sums: Sequence[SSAValue],
    ) -> Sequence[SSAValue]:
        b, lhs, shape = self.b, self.contract.lhs, self.contract.lhs.source_type.shape
        taps = range(count_points(self.unrolled).evaluate({}))
        across, member = self._border_across(), self.contract.axes[-1]
        start, run = point, lanes
        if shuffles is not None:
            start = point | unflatten(lanes.position - lanes.lane, self.channels) | {member: Expr()}
            length = int(shuffles.max()) + 1
            run = b.lanes(0, max(1 << (length - 1).bit_length(), 2), length)

        def index_at(pixel: int, tap: int) -> Shape:
            here = unflatten(first + pixel, self.along) | unflatten(tap, self.unrolled)
            *rest, channel = lhs.index(self.f.at(start | here).point)
            return *rest, channel if shuffles is None else channel + run.lane

        def multiply(_: Expr, before: Sequence[SSAValue]) -> Sequence[SSAValue]:
            known = {n: b.let(index_at(0, 0)[n], shape[n]) for n in across}
            load, after = cache(partial(self.f.at(start, run).load, lhs)), list(before)

            @cache
            def factor(index: Shape, k: int) -> SSAValue:
                if shuffles is None:
                    return load(index)
                chosen = np.resize(shuffles[k], self.lanes).tolist()
                return b.shuffle(load(index), load(index), chosen)

            # From left to right, so that few inputs are in registers at once.
            steps = [
                (pixel, tap, tuple(known.get(n, at) for n, at in enumerate(index_at(pixel, tap))))
                for pixel, tap in sorted(pairs(range(self.strip), taps), key=sum)
            ]
            for k in range(1 if shuffles is None else len(shuffles)):
                here = {member: Expr.of(k)} | point
                weights = [self.f.at(here | unflatten(tap, self.unrolled), lanes) for tap in taps]
                for pixel, tap, index in steps:
                    weight = weights[tap][self.contract.rhs.result]
                    after[pixel] = b.fma(factor(index, k), weight, after[pixel])
            return after

        if not across:
            return multiply(Expr(), sums)
        once = b.select(b.is_inside(index_at(0, 0), shape, across), b.index(1), 0)
        return b.fold(b.bind(once, 2), sums, multiply, "inside")

    def _border_across(self) -> list[int]:
        """The dimensions in which a whole row of the window lies either in or out of the image."""
        axes, lhs = Axes(), self.contract.lhs
        index, member = lhs.index(axes), self.contract.axes[-1]
        varying = *self.along, *self.unrolled, *self.channels, member
        return [
            n
            for n in lhs.unproved(index)
            if not any(index[n].depends_on(axes[axis]) for axis in varying)
        ]
