"""The least that any arena could be: the most bytes that a plan has alive at one time."""

from xdsl.parser import Parser

from stepwell.dialects.graph import FuncOp
from stepwell.dialects.kernel import ScatterOp, TensorOp
from stepwell.lowering.compilation import Compilation
from stepwell.lowering.kernel.memory.buffer_assignment import Timeline


def arena_and_live_bytes(plan: str) -> tuple[int, int]:
    """From the text of `plan-memory`, for a graph with constant sizes and without control flow."""
    function = FuncOp.of(Parser(Compilation(), plan).parse_module())
    timeline = Timeline(function)
    alive = [0] * len(timeline.time)
    for op, time in timeline.time.items():
        if (
            isinstance(op, TensorOp)
            and op.allocation is not None
            and op.allocation.data.space == "arena"
        ):
            size = op.result.type.elements.evaluate({}) * op.result.type.dtype.numpy.itemsize
            is_in_place = isinstance(op, ScatterOp) and op.base is not None
            for moment in range(time + is_in_place, timeline.last_read(op.result) + 1):
                alive[moment] += size
    assert function.arena is not None
    return function.arena.data[0].evaluate({}), max(alive)
