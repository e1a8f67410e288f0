"""Index-set splitting: cuts a row where a clamp or a wrap-around in an index takes effect.

A concatenation, a reflection or a roll reads each such piece in order, so it needs no gather.
"""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from xdsl.ir import SSAValue

from ....dialects import index
from ....dialects.index import Call, Expr, at_most
from ....dialects.kernel import KernelOp
from ...kernel.axes import Axes, count_points

# Each piece gets code of its own.
MOST_PIECES = 8

Piece: TypeAlias = tuple[Expr, Expr]
"""A start and a length."""


def pieces_of(kernel: KernelOp, inner: Sequence[SSAValue]) -> list[Piece]:
    """The pieces of the row that runs along `inner`, in order. Most rows are one piece."""
    whole = Expr(), count_points(inner)
    if len(inner) != 1 or kernel.reductions:
        return [whole]
    done, pending = list[Piece](), [whole]
    while pending and len(done) + len(pending) <= MOST_PIECES:
        start, length = pending.pop()
        axes, step = Axes(), index.axis("step", length)
        axes[inner[0]] = start + step
        places = (at for load in kernel.loads() for at in load.index(axes))
        cuts = (cut for at in places for cut in _cuts(at, step) if cut not in (0, length))
        if cut := next((x for x in cuts if at_most(0, x) and at_most(x, length)), None):
            pending += [(start + cut, length - cut), (start, cut)]
        else:
            done.append((start, length))
    return [whole] if pending else done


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
