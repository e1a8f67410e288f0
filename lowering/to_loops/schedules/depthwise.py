"""The schedule for a convolution in which each channel has its own window.

    for each task: one strip of a row of pixels
        for each vector of channels
            for each row of the window that meets the image: multiply it into the strip
            for each pixel of the strip: epilogue and store

The pixels of a strip share the weights, and most of their inputs, in registers.
"""

from collections.abc import Sequence
from itertools import product as pairs

from xdsl.dialects.builtin import VectorType
from xdsl.ir import SSAValue

from ....dialects.index import Expr, Shape, ceil_div, minimum
from ....dialects.kernel import ContractOp
from ...kernel.axes import Axes, ProductAxes, count_points, extent_of, unflatten
from ..builder import Lanes
from .body import KernelFunction
from .tiles import FMA_LATENCY, PORTS

# Enough independent sums to keep the multipliers busy.
LONGEST_STRIP = FMA_LATENCY * PORTS
# A row of the window up to this length is unrolled.
LONGEST_UNROLLED = 11


def schedule_depthwise(f: KernelFunction, contract: ContractOp) -> None:
    _Depthwise(f, contract).emit()


class _Depthwise:
    def __init__(self, f: KernelFunction, contract: ContractOp) -> None:
        self.f, self.b, self.contract = f, f.b, contract
        roles = ProductAxes.of(f.kernel)
        self.channels, self.outer, self.along = roles.batch, roles.rows[:-1], roles.rows[-1:]
        self.lanes = f.target.lanes(contract.rhs.source_type.dtype)

        # All strips have one length. A dynamic row may be a single pixel, so its strips are too.
        self.length = count_points(self.along)
        self.strips = ceil_div(self.length, LONGEST_STRIP if self.length.constant else 1)
        self.strip = ceil_div(self.length, self.strips).constant or 1
        self.sums = f.b.scratch(contract.result.type, self.strip * self.lanes, "sums")

        taps = list(contract.axes[:-1])
        is_short = 0 < (extent_of(taps[-1]).constant or 0) <= LONGEST_UNROLLED
        self.unrolled = taps[-1:] if is_short else []
        self.rolled = [axis for axis in contract.axes if axis not in self.unrolled]

    def emit(self) -> None:
        b, channels = self.b, count_points(self.channels)
        cycles = self.strip * ceil_div(channels, self.lanes) * count_points(self.contract.axes)
        with b.tasks(count_points(self.outer), self.strips, cycles=cycles) as (row, strip):
            spare = self.length - self.strip  # the last strip overlaps the one before
            first = b.let(minimum(strip * self.strip, spare), spare + 1)
            for lanes in b.vectors(channels, self.lanes):
                point = unflatten(row, self.outer) | unflatten(lanes.position, self.channels)
                self._strip(point, first, lanes)

    def _strip(self, point: dict[SSAValue, Expr], first: Expr, lanes: Lanes) -> None:
        b = self.b
        zeros = [b.constant(0, VectorType(self.contract.result.type, [self.lanes]))] * self.strip
        totals = b.fold(
            count_points(self.rolled),
            zeros,
            lambda k, sums: self._row(point | unflatten(k, self.rolled), first, lanes, sums),
            "tap",
        )
        slot = b.lanes(0, self.lanes, self.lanes)
        for pixel, total in enumerate(totals):
            b.store(total, self.sums, pixel * self.lanes + slot.position, slot)

        with b.loop(self.strip, "pixel", unroll=self.f.group == 1) as pixel:
            total = b.load(self.sums, pixel * self.lanes + slot.position, slot)
            body = self.f.at(point | unflatten(first + pixel, self.along), lanes)
            body.given(self.contract.result, total).store_result()

    def _row(
        self, point: dict[SSAValue, Expr], first: Expr, lanes: Lanes, sums: Sequence[SSAValue]
    ) -> Sequence[SSAValue]:
        b, lhs, shape = self.b, self.contract.lhs, self.contract.lhs.source_type.shape
        taps = range(count_points(self.unrolled).evaluate({}))
        across = self._border_across()

        def index_at(pixel: int, tap: int) -> Shape:
            here = unflatten(first + pixel, self.along) | unflatten(tap, self.unrolled)
            return lhs.index(self.f.at(point | here).point)

        def multiply(_: Expr, before: Sequence[SSAValue]) -> Sequence[SSAValue]:
            known = {n: b.let(index_at(0, 0)[n], shape[n]) for n in across}
            weights = [self.f.at(point | unflatten(tap, self.unrolled), lanes) for tap in taps]
            inputs: dict[Shape, SSAValue] = {}
            after = list(before)
            # From left to right, so that few inputs are in registers at once.
            for pixel, tap in sorted(pairs(range(self.strip), taps), key=sum):
                index = tuple(known.get(n, at) for n, at in enumerate(index_at(pixel, tap)))
                if index not in inputs:
                    inputs[index] = weights[tap].load(lhs, index)
                weight = weights[tap][self.contract.rhs.result]
                after[pixel] = b.fma(inputs[index], weight, after[pixel])
            return after

        if not across:
            return multiply(Expr(), sums)
        once = b.select(b.is_inside(index_at(0, 0), shape, across), b.index(1), 0)
        return b.fold(b.bind(once, 2), sums, multiply, "inside")

    def _border_across(self) -> list[int]:
        """The dimensions in which a whole row of the window lies either in or out of the image."""
        axes, lhs = Axes(), self.contract.lhs
        index, varying = lhs.index(axes), [*self.along, *self.unrolled, *self.channels]
        return [
            n
            for n in lhs.unproved(index)
            if not any(index[n].depends_on(axes[axis]) for axis in varying)
        ]
