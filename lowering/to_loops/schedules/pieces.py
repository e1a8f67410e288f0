"""Index-set splitting: cuts a row where a clamp or a wrap-around in an index takes effect.

A concatenation, a reflection or a roll reads each such piece in order, so it needs no gather.
"""

import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from xdsl.dialects import arith
from xdsl.ir import SSAValue

from ....dialects import index
from ....dialects.index import Call, Expr, at_most, ceil_div, maximum, minimum
from ....dialects.kernel import KernelOp
from ...kernel.axes import Axes, Point, count_points, unflatten
from ..builder import Lanes
from .body import KernelScope

# Each piece gets code of its own.
MOST_PIECES = 8
# A masked vector is slower than so few scalars.
LONGEST_SCALAR_RUN = 4

Piece: TypeAlias = tuple[Expr, Expr]
"""A start and a length."""
Vectors: TypeAlias = Iterator[tuple[Expr, Lanes | None]]
"""Emits loops along a row. Inside each, it gives the position, and the lanes if it has any."""


def pieces_of(kernel: KernelOp, inner: Sequence[SSAValue]) -> list[Piece]:
    """The pieces of the row that runs along `inner`, in order. Most rows are one piece."""
    whole = Expr(), count_points(inner)
    if not inner or kernel.reductions:
        return [whole]
    done, pending = list[Piece](), [whole]
    while pending and len(done) + len(pending) <= MOST_PIECES:
        start, length = pending.pop()
        axes, step = Axes(), index.axis("step", length)
        axes.update(unflatten(start + step, inner))
        places = map(axes.offset, kernel.loads())
        cuts = (cut for at in places for cut in _cuts(at, step) if cut not in (0, length))
        if cut := next((x for x in cuts if at_most(0, x) and at_most(x, length)), None):
            pending += [(start + cut, length - cut), (start, cut)]
        else:
            done.append((start, length))
    return [whole] if pending else done


def vectors_in_pieces(f: KernelScope, pieces: Sequence[Piece], block: Expr, most: int) -> Vectors:
    """A loop for each piece, over what it has in one block of `most` elements."""
    b, width, length = f.b, f.target.lanes(), sum(pieces[-1], Expr())
    for start, extent in pieces:
        first, count = Expr(), extent
        if not at_most(length, most):
            first = b.let(maximum(block * most - start, 0), length)
            end = minimum((block + 1) * most - start, extent)
            count = b.let(maximum(end - first, 0), most + 1)
        if at_most(extent, LONGEST_SCALAR_RUN):
            with b.loop(count, unroll=True) as n:
                yield start + b.within(first + n, extent), None
            continue
        for lanes in b.vectors(count, width, f.group, unroll=at_most(count, 4 * width)):
            yield start + b.within(first + lanes.position, extent), lanes


def branches_to_parts(f: KernelScope, row: Point) -> Iterator[Point]:
    """A branch for each part of a concatenation along an outer axis, which reads no other."""
    b, selects = f.b, any(isinstance(op, arith.SelectOp) for op in f.kernel.block.ops)
    for axis, at in row.items() if selects else ():
        if len(pieces := pieces_of(f.kernel, [axis])) > 1:
            for start, extent in pieces:
                with b.when(b.is_inside((at - start,), (extent,), [0])):
                    yield row | {axis: start + b.bind(b.index(at - start), extent)}
            return
    yield row


def period_of(f: KernelScope, inner: Sequence[SSAValue]) -> Expr | None:
    """The length of the equal runs in which a row is read, as when it joins a tensor's heads.

    It is None if there are none, if they are short, or if plain vectors never straddle two.
    """
    kernel, axes, step = f.kernel, Axes(), index.axis("step", length := count_points(inner))
    axes.update(unflatten(step, inner))
    calls = (x for load in kernel.loads() for x in axes.offset(load).atoms() if isinstance(x, Call))
    periods = (x.rhs for x in calls if x.function in ("div", "mod") and x.lhs == step)
    fitting = (x for x in periods if x.is_size and length % x == 0)
    period = min(fitting, key=lambda period: period.constant or math.inf, default=None)
    if period is None or kernel.reductions or at_most(period, LONGEST_SCALAR_RUN):
        return None
    return None if period % (f.group * f.target.lanes()) == 0 else period


def vectors_in_periods(
    f: KernelScope, length: Expr, period: Expr, block: Expr, most: int
) -> Vectors:
    """A loop over the periods that start in one block of `most` elements, and loops within each."""
    b, count = f.b, length // period
    first, end = (
        b.let(minimum(ceil_div(n * most, period), count), count + 1) for n in (block, block + 1)
    )
    with b.loop(b.let(end - first, count + 1), "period") as n:
        start = b.let(first + n, count) * period
        for lanes in b.vectors(period, f.target.lanes(), f.group):
            yield start + b.within(lanes.position, period), lanes


def _cuts(place: Expr, step: Expr) -> Iterator[Expr]:
    """The steps at which a call in `place` starts to give something else, the innermost first."""
    for call in place.atoms():
        if not isinstance(call, Call) or not Expr.of(call).depends_on(step):
            continue
        yield from _cuts(call.lhs, step)
        yield from _cuts(call.rhs, step)
        if call.function == "mod" and (start := call.lhs - step).is_size:
            yield from (-start, call.rhs - start, 2 * call.rhs - start)
        elif call.function in ("min", "max"):
            for moving, limit in ((call.lhs, call.rhs), (call.rhs, call.lhs)):
                if (tie := limit - moving + step).is_size:  # the tie stays with the moving side
                    yield tie + (call.function == "min")
