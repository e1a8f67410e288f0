"""One row times a large weight, which takes as long as the weight needs to come from memory.

A core gets a quarter more bytes a second from several places at once than from one, since its
prefetcher runs only so far ahead in each page. Prefetch instructions do not make up for that.
"""

from collections.abc import Callable, Sequence

from xdsl.ir import SSAValue

from ....dialects.index import Expr, at_most
from ....dialects.tensor import TensorType
from ...target.cpu import Target
from ..builder import LoopBuilder
from ..emitter import lanes_of

MOST_STREAMS = 8
BYTES_PER_CYCLE = 4
# A model with weights as large as this seldom fits in a core's cache.
LARGE_BYTES = 256 << 10


def is_from_memory(weight: TensorType) -> bool:
    return at_most(LARGE_BYTES, weight.elements * weight.dtype.numpy.itemsize)


def count_streams(target: Target, vectors: int, taps: Expr, depth: Expr) -> int:
    """The most that divide the work evenly, and whose sums fit in registers."""
    most = min((target.vector_registers - 1) // vectors, MOST_STREAMS)
    shared = depth if taps == 1 else taps
    return next((n for n in range(most, 1, -1) if shared % n == 0), 1)


def multiply_streams(
    b: LoopBuilder,
    depth: Expr,
    zeros: Sequence[SSAValue],
    step: Callable[[Expr], Sequence[tuple[SSAValue, Sequence[SSAValue]]]],
    multiply_add: Callable[[SSAValue, SSAValue, SSAValue], SSAValue] | None = None,
) -> Sequence[SSAValue]:
    """Like `tiles.multiply`, but `step(k)` gives each scalar with vectors of its own."""
    add, lanes = multiply_add or b.fma, lanes_of(zeros[0])

    def add_step(k: Expr, sums: Sequence[SSAValue]) -> list[SSAValue]:
        running, splats = iter(sums), ((b.splat(x, lanes), vectors) for x, vectors in step(k))
        return [add(x, vector, next(running)) for x, vectors in splats for vector in vectors]

    return b.fold(depth, zeros, add_step)
