"""The schedule for scans. A task runs along the scanned axis, with the total in registers.

If further axes follow that one, each lane scans one column of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from xdsl.dialects import arith
from xdsl.dialects.builtin import f32, f64
from xdsl.ir import SSAValue

from ....dialects.index import Expr, ceil_div
from ....dialects.kernel import ScanOp, TensorOp
from ...kernel.axes import Point, count_points, unflatten
from ...target.cpu import Target
from ..builder import Lanes
from ..emitter import with_lanes
from ..tasks import Tasks
from .body import VECTORS_IN_FLIGHT, split_for_vectors
from .combiners import Combiner, log_add_exp
from .function import KernelFunction
from .schedule import Schedule
from .tiles import block_length


@dataclass(frozen=True, kw_only=True)
class Scan(Schedule):
    name = "scan"

    @classmethod
    def applies_to(cls, kernel: TensorOp) -> bool:
        return isinstance(kernel, ScanOp)

    @classmethod
    def select(cls, kernel: TensorOp, target: Target, width: int | None) -> tuple[Self, str]:
        task = "some columns" if _split(kernel)[1] else "a row"
        return cls(), f"each element needs the one before, so a task is {task}"

    def tasks(self, kernel: TensorOp, target: Target) -> Tasks:
        assert isinstance(kernel, ScanOp)
        rows, columns = map(count_points, _split(kernel))
        blocks = ceil_div(columns, VECTORS_IN_FLIGHT * target.lanes())
        return Tasks((rows, blocks), kernel.extents[kernel.dimension] * target.machine.latency)

    def emit(self, f: KernelFunction) -> None:
        (rows, columns), width = _split(f.tensor), f.target.lanes()
        most = VECTORS_IN_FLIGHT * width
        with f.each_task() as (row, block):
            if not columns:
                return _scan(f, unflatten(row, rows), None)
            length = block_length(count_points(columns), block, most, width)
            for lanes in f.b.vectors(length, width, VECTORS_IN_FLIGHT):
                point = unflatten(row, rows) | unflatten(block * most + lanes.position, columns)
                _scan(f, point, lanes)


def _split(scan: TensorOp) -> tuple[list[SSAValue], list[SSAValue]]:
    """The axes that number the rows, and those that the vectors run along."""
    assert isinstance(scan, ScanOp)
    outer, columns = split_for_vectors(scan, list(scan.axes[scan.dimension + 1 :]))
    return [*scan.axes[: scan.dimension], *outer], columns


def _scan(f: KernelFunction, point: Point, lanes: Lanes | None) -> None:
    b, scan = f.b, f.kernel
    assert isinstance(scan, ScanOp)
    element, mode = scan.yielded[0], scan.mode.data
    widens = element.type == f32 and mode not in ("max", "min")
    type = f64 if widens else element.type
    combiner = Combiner.of("max" if mode == "logsumexp" else mode, type)
    combine = log_add_exp if mode == "logsumexp" else combiner.join

    def step(k: Expr, so_far: Sequence[SSAValue]) -> list[SSAValue]:
        body = f.at(point | {scan.axes[scan.dimension]: k}, lanes)
        value = b.apply(arith.ExtFOp, body[element], result=f64) if widens else body[element]
        total = combine(b, so_far[0], value)
        stored = b.apply(arith.TruncFOp, total, result=f32) if widens else total
        b.store(stored, *body.place_of(None), lanes)
        return [total]

    start = b.constant(combiner.identity, with_lanes(type, lanes and lanes.width))
    b.fold(scan.extents[scan.dimension], [start], step)
