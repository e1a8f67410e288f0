"""The schedules for scans and scatters, whose elements have to be taken in order."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from xdsl.dialects import arith
from xdsl.ir import SSAValue

from ....dialects.index import Expr, flatten
from ....dialects.kernel import ScanOp, ScatterOp
from ....dialects.tensor import DType
from ...kernel.axes import count_points, unflatten
from ..builder import INDEX
from .body import KernelFunction
from .combiners import Combiner, log_add_exp
from .tiles import FMA_LATENCY


def schedule_scan(f: KernelFunction, scan: ScanOp) -> None:
    """Each row is a task."""
    b, (*rows, along), length = f.b, scan.axes, scan.extents[-1]
    is_logarithmic, type = scan.mode.data == "logsumexp", scan.yielded[0].type
    combiner = Combiner.of("max" if is_logarithmic else scan.mode.data, type)
    combine = partial(log_add_exp, b) if is_logarithmic else partial(b.apply, combiner.op)
    with b.tasks(count_points(rows), cycles=length * FMA_LATENCY) as (row,):

        def step(k: Expr, so_far: Sequence[SSAValue]) -> list[SSAValue]:
            total = combine(so_far[0], f.at(unflatten(row, rows) | {along: k})[scan.yielded[0]])
            b.store(total, f.output, flatten([row, k], [count_points(rows), length]))
            return [total]

        b.fold(length, [b.constant(combiner.identity, type)], step)


def schedule_scatter(f: KernelFunction, scatter: ScatterOp) -> None:
    """One task, so that of two updates to an element the later wins. The output holds the base."""
    b, type = f.b, scatter.result.type
    with b.tasks(1, cycles=count_points(scatter.axes)), ExitStack() as loops:
        point = [loops.enter_context(b.loop(extent)) for extent in scatter.extents]
        body = f.at(dict(zip(scatter.axes, point, strict=True)))
        position, value = (body[yielded] for yielded in scatter.yielded)
        offset = b.bind(b.apply(arith.IndexCastOp, position, result=INDEX), type.elements)
        if scatter.mode.data != "set":
            old = b.load(f.output, offset)
            old = b.compare("ne", old, 0) if type.dtype is DType.bool else old
            value = b.apply(Combiner.of(scatter.mode.data, value.type).op, old, value)
        b.store(value, f.output, offset)
