"""The schedule for Fourier transforms. A task takes one signal in each lane of a vector.

So no butterfly shuffles, and each root of unity serves a whole vector. Signals that are contiguous
in memory are transposed on their way in and out, a square at a time.
"""

from dataclasses import dataclass
from typing import Self

from xdsl.ir import SSAValue

from .....dialects.index import Expr, ceil_div, flatten, minimum
from .....dialects.kernel import FourierOp, TensorOp
from ....kernel.axes import Axes
from ....target.cpu import Target
from ...builder import Lanes
from ...tasks import Tasks
from ..function import KernelFunction
from ..schedule import Schedule
from .stockham import Signals

# For one number in each lane, through all stages.
CYCLES_PER_VECTOR = 40


@dataclass(frozen=True, kw_only=True)
class Fourier(Schedule):
    name = "fourier"

    @classmethod
    def applies_to(cls, kernel: TensorOp) -> bool:
        return isinstance(kernel, FourierOp)

    @classmethod
    def select(cls, kernel: TensorOp, target: Target, width: int | None) -> tuple[Self, str]:
        return cls(), "an FFT runs on one signal in each lane"

    def tasks(self, kernel: TensorOp, target: Target) -> Tasks:
        across, width = _axis_of_lanes(kernel), target.lanes(kernel.result.type.dtype)
        grid = kernel.extents[2 - across], ceil_div(kernel.extents[across], width)
        return Tasks(grid, kernel.extents[1] * CYCLES_PER_VECTOR)

    def emit(self, f: KernelFunction) -> None:
        op = f.kernel
        assert isinstance(op, FourierOp)
        signals = Signals(f.b, op, f.target.lanes(op.result.type.dtype))
        with f.each_task() as (other, vector):
            task = _Task(f, signals, other, vector * signals.lanes.width)
            task.read_transposed() if _reads_along_signals(op) else task.read()
            signals.transform()
            task.write_transposed() if _axis_of_lanes(op) == 0 else task.write()


def _axis_of_lanes(kernel: TensorOp) -> int:
    return 0 if kernel.extents[2] == 1 else 2


def _reads_along_signals(op: FourierOp) -> bool:
    """Whether more loads are contiguous along a signal than from one to the next."""
    axes = Axes()
    offsets = [axes.offset(load) for load in op.loads()]
    along, across = (
        sum(offset.stride(axes[op.axes[n]]) == 1 for offset in offsets if op.extents[n] != 1)
        for n in (1, _axis_of_lanes(op))
    )
    return along >= across


class _Task:
    """Moves the signals from `first` on between the tensors and the stack."""

    def __init__(self, f: KernelFunction, signals: Signals, other: Expr, first: Expr) -> None:
        self.f, self.b, self.op, self.signals = f, f.b, f.tensor, signals
        self.other, self.first, self.width = other, first, signals.lanes.width
        self.left = self.op.extents[_axis_of_lanes(self.op)] - first
        self.parts, _, self.results, _ = self.op.result.type.shape
        self.square = f.b.scratch(signals.type, 2 * self.width**2, "square")

    def read(self) -> None:
        lanes = self.b.lanes(self.first, self.width, self.left)
        with self.b.loop(self.op.extents[1], "k") as k:
            for part, value in enumerate(values := self._input(lanes.position, k, lanes)):
                self.signals.store(value, k * len(values) + part)

    def read_transposed(self) -> None:
        b, parts = self.b, len(self.op.yielded)
        for lanes in b.vectors(self.op.extents[1], self.width):
            with b.loop(self.width, "signal") as n:  # lanes that are left over repeat the last
                signal = self.first + minimum(n, self.left - 1)
                for part, value in enumerate(self._input(signal, lanes.position, lanes)):
                    b.store(value, self.square, self._in_square(part, n), self.signals.lanes)
            with b.loop(parts, "part") as part:
                places = (self._in_square(part, n) for n in range(self.width))
                rows = [b.load(self.square, at, self.signals.lanes) for at in places]
                for k, column in enumerate(b.transpose(rows)):
                    self.signals.store(column, (lanes.position - lanes.lane + k) * parts + part)

    def write(self) -> None:
        b = self.b
        for lanes in b.vectors(minimum(self.left, self.width), self.width):
            with b.loop(self.parts, "part") as part, b.loop(self.results, "k") as k:
                value = self.signals.load(k * self.parts + part)
                self._output(value, part, self.first + lanes.position, k, lanes)

    def write_transposed(self) -> None:
        b, whole = self.b, self.signals.lanes
        with b.loop(self.parts, "part") as part:
            for lanes in b.vectors(self.results, self.width):
                start = lanes.position - lanes.lane
                slots = ((start + k) * self.parts + part for k in range(self.width))
                for n, row in enumerate(b.transpose(list(map(self.signals.load, slots)))):
                    b.store(row, self.square, self._in_square(0, n), whole)
                with b.loop(minimum(self.left, self.width), "signal") as n:
                    row = b.load(self.square, self._in_square(0, n), whole)
                    self._output(row, part, self.first + n, lanes.position, lanes)

    def _index(self, signal: Expr, k: Expr) -> tuple[Expr, Expr, Expr]:
        return (self.other, k, signal) if _axis_of_lanes(self.op) else (signal, k, self.other)

    def _input(self, signal: Expr, k: Expr, lanes: Lanes) -> list[SSAValue]:
        body = self.f.at(dict(zip(self.op.axes, self._index(signal, k), strict=True)), lanes)
        return [body[value] for value in self.op.yielded]

    def _output(self, value: SSAValue, part: Expr, signal: Expr, k: Expr, lanes: Lanes) -> None:
        offset = flatten([part, *self._index(signal, k)], self.op.result.type.shape)
        self.b.store(value, self.f.output, offset, lanes)

    def _in_square(self, part: Expr | int, row: Expr | int) -> Expr:
        return self.signals.lanes.lane + (part * self.width + row) * self.width
