"""What a product fetches while it multiplies: the next weights, and the lines for its epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import SSAValue

from ....abi import CACHE_LINE
from ....dialects.index import Expr, at_most, ceil_div, minimum
from ....dialects.kernel import LoadOp
from ....dialects.tensor import TensorType, type_of
from ...kernel.axes import Axes
from ...target.cpu import Target
from ..builder import LoopBuilder
from .body import Body, stored_type
from .function import KernelFunction

# With dynamic rows, the prefetches keep up if there are this many tiles.
FEW_TILES = 3
# A core gets a quarter more bytes a second from several places at once than from one, since its
# prefetcher runs only so far ahead in each page. Prefetch instructions do not make up for that.
MOST_STREAMS = 8


def is_from_memory(weight: TensorType, target: Target) -> bool:
    """Whether a weight is so large that its model will hardly fit in a core's cache."""
    large = min(target.machine.l2_share, 256 << 10)
    return at_most(large, weight.bytes)


@dataclass(frozen=True)
class Prefetch:
    """Prefetches the next K block of a packed factor, shared among the tiles of the current one."""

    b: LoopBuilder
    packed: SSAValue
    layout: TensorType
    step: int
    """How many elements one step reads."""
    pace: Expr
    """How many elements are prefetched for each step of a tile."""

    @staticmethod
    def of(
        b: LoopBuilder, packed: SSAValue, layout: TensorType, step: int, tiles: Expr
    ) -> Prefetch:
        return Prefetch(b, packed, layout, step, b.let(ceil_div(step, tiles), step + 1))

    def start(self, block: Expr, tile: Expr, steps: Expr) -> Expr:
        """The offset at which a tile starts to prefetch.

        It stays inside the factor, since prefetches of unmapped pages are slow.
        """
        end, share = self.layout.elements, self.pace * steps
        return self.b.let(minimum(block + tile * share, end - share), end)

    def emit(self, start: Expr, k: Expr, steps: int) -> None:
        pace = self.pace.constant or -(-self.step // FEW_TILES)
        for line in range(0, steps * pace, CACHE_LINE // self.layout.dtype.numpy.itemsize):
            self.b.prefetch(self.packed, start + k * self.pace + line)


def large_accesses(f: KernelFunction, along: Sequence[SSAValue]) -> list[LoadOp | None]:
    """The epilogue's accesses to prefetch: contiguous `along` a tensor too large for the cache.

    They are loads, or None for the store. A tile touches a few lines in each of its rows, which the
    CPU's own prefetcher does not follow.
    """
    axes, kernel = Axes(), f.tensor

    def is_large(type: TensorType) -> bool:
        return at_most(f.target.machine.scratch_bytes, type.bytes)

    def runs_along(offset: Expr) -> bool:
        return any(offset.stride(axes[axis]) == 1 for axis in along)

    loads = (op for op in kernel.block.ops if isinstance(op, LoadOp))
    plain = (op for op in loads if set(op.axes) <= {*kernel.axes, *f.band})
    found: list[LoadOp | None] = [
        op for op in plain if is_large(op.source_type) and runs_along(axes.offset(op))
    ]
    result = stored_type(kernel)
    if is_large(result) and not result.dtype.is_quantised and runs_along(f.result_offset(axes)):
        found.append(None)
    return found


def prefetch_accesses(body: Body, accesses: Sequence[LoadOp | None], columns: int) -> None:
    f = body.scope
    for access in accesses:
        dtype = type_of(f.kernel.results[0] if access is None else access.source).dtype
        buffer, start = body.place_of(access)
        for line in range(0, columns, CACHE_LINE // dtype.numpy.itemsize):
            f.b.prefetch(buffer, start + line)
