"""The loops of a `kernel.check`, which has no schedule.

All threads screen the values in vectors. Only if one is bad does a scalar loop look for the first,
so that the error is the same for any number of threads.
"""

from collections.abc import Sequence

from xdsl.dialects import arith
from xdsl.dialects.builtin import i1, i64
from xdsl.ir import SSAValue

from ....dialects.index import Expr, at_most, ceil_div, minimum
from ....dialects.kernel import CheckOp
from ...kernel.axes import axes_behind, count_points, unflatten
from ...target.cpu import Target
from ..builder import INDEX, buffer_type
from ..tasks import GRAIN_CYCLES, Tasks, scaled
from .body import split_for_vectors
from .combiners import Combiner
from .function import KernelFunction
from .rows import BLOCK
from .tiles import block_length

# So few values are not worth the code that screens them.
MOST_UNSCREENED = 256


def emit_check(f: KernelFunction, check: CheckOp) -> SSAValue:
    """Emits a check, and returns whether it fails.

    If it has bounds, the output then holds the bad index and the two bounds.
    """
    b, (axes, count) = f.b, _distinct_values(check)
    if not at_most(count, MOST_UNSCREENED):
        found = b.as_parameter(b.scratch(i64, 1, "found"))
        b.store(b.constant(0, i64), found, 0)
        tasks, output = screening_tasks(check, f.target), buffer_type(i64)
        screen = f.module.outline(check, f"{f.name}.screen", tasks, _screen, output=output)
        screen.call(b, [*f.buffers.values(), found], GRAIN_CYCLES)
        count *= b.bind(b.apply(arith.IndexCastOp, b.load(found, 0), result=INDEX), 2)

    def step(position: Expr, failed: Sequence[SSAValue]) -> list[SSAValue]:
        point = unflatten(b.let(position, count_points(axes)), axes)
        bad = _is_bad(f, value := f.at(point)[check.yielded[0]])
        if bounds := _bounds(f):
            with b.when(b.compare("ugt", bad, failed[0])):
                for slot, word in enumerate((value, *bounds)):
                    b.store(word, f.output, slot)
        return [b.apply(arith.OrIOp, bad, failed[0])]

    return b.fold(count, [b.constant(0, i1)], step, "i")[0]


def screening_tasks(check: CheckOp, target: Target) -> Tasks:
    outer, inner = map(count_points, split_for_vectors(check, _distinct_values(check)[0]))
    cycles = scaled(minimum(inner, BLOCK), 2 / target.lanes()) + target.machine.latency
    return Tasks((outer, ceil_div(inner, BLOCK)), cycles)


def _distinct_values(check: CheckOp) -> tuple[list[SSAValue], Expr]:
    """The axes that the value varies along, and their points, or 0 if another axis is empty."""
    varying = axes_behind(check.yielded[0])
    axes = [axis for axis in check.axes if axis in varying]
    repeats = count_points(axis for axis in check.axes if axis not in varying)
    return axes, count_points(axes) * minimum(repeats, 1)


def _screen(f: KernelFunction) -> None:
    """Emits the tasks that set the output to 1 if any value is bad."""
    b, check, width = f.b, f.kernel, f.target.lanes()
    assert isinstance(check, CheckOp)
    outer, inner = split_for_vectors(check, _distinct_values(check)[0])
    with f.each_task() as (i, block):
        for lanes in b.vectors(block_length(count_points(inner), block, BLOCK, width), width):
            point = unflatten(i, outer) | unflatten(block * BLOCK + lanes.position, inner)
            bad = _is_bad(f, f.at(point, lanes)[check.yielded[0]])
            bad = bad if lanes.mask is None else b.apply(arith.AndIOp, lanes.mask, bad)
            with b.when(Combiner.of("max", i1).join_lanes(b, bad)):
                b.store(b.constant(1, i64), f.output, 0)


def _bounds(f: KernelFunction) -> list[SSAValue]:
    assert isinstance(f.kernel, CheckOp)
    bounds = f.kernel.bounds.data if f.kernel.bounds else ()
    return [f.b.apply(arith.IndexCastOp, f.b.index(bound), result=i64) for bound in bounds]


def _is_bad(f: KernelFunction, value: SSAValue) -> SSAValue:
    if not (bounds := _bounds(f)):
        return f.b.compare("eq", value, 0)
    lowest, limit = bounds
    return f.b.compare("uge", f.b.sub(value, lowest), f.b.sub(limit, lowest))
