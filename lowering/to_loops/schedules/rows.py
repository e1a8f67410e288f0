"""The schedule for element-wise kernels, reductions and scatters to distinct positions."""

from functools import reduce

from xdsl.ir import SSAValue

from ....dialects.index import Call, Expr, at_most, ceil_div, maximum, minimum, product
from ....dialects.kernel import KernelOp, LoadOp, LoopOp
from ...kernel.axes import Axes, count_points, proper_axes, row_axes, unflatten
from .body import VECTORS_IN_FLIGHT, Body, KernelFunction, split_for_vectors
from .tiles import piece_length

# Enough elements to make a task's own arithmetic negligible, and few enough to share a long row.
CHUNK = 2048
# Up to this length, gathering from many rows beats a masked load and a sum across its lanes.
SHORT = 4
# The most vectors of a row that each get code of their own.
MOST_SPELLED_OUT = 16


def schedule_rows(f: KernelFunction, kernel: KernelOp) -> None:
    rows = row_axes(kernel) if kernel.reductions else proper_axes(kernel)
    rest = [axis for axis in proper_axes(kernel) if axis not in rows]
    if not _are_short(kernel, rows) and not _neighbouring_rows_are_adjacent(kernel, rows):
        _vectors_along_a_row(f, kernel, rows, rest)
    else:
        _vectors_across_rows(f, kernel, rows, rest)


def _vectors_along_a_row(
    f: KernelFunction, kernel: KernelOp, rows: list[SSAValue], rest: list[SSAValue]
) -> None:
    """Softmax over the last axis: reduce one row, then write it."""
    b, width = f.b, f.target.lanes()
    outer, inner = split_for_vectors(kernel, rest, f)
    with b.tasks(count_points(rows), cycles=ceil_div(_ops_per_row(kernel, rest), width)) as (row,):
        body = _reduce(f.at(unflatten(row, rows)), kernel)
        if not rest:
            body.store_result()
            return
        with b.loop(count_points(outer)) as i:
            for lanes in b.vectors(count_points(inner), width, f.group):
                body.at(
                    unflatten(i, outer) | unflatten(lanes.position, inner), lanes
                ).store_result()


def _vectors_across_rows(
    f: KernelFunction, kernel: KernelOp, rows: list[SSAValue], rest: list[SSAValue]
) -> None:
    """Sums of columns, and element-wise kernels, where a row is one element: a row in each lane."""
    b, width = f.b, f.target.lanes()
    outer, inner = split_for_vectors(kernel, rows, f)
    length = count_points(inner)
    group = VECTORS_IN_FLIGHT if kernel.reductions else f.group
    chunk = group * width if kernel.reductions else CHUNK
    cycles = ceil_div(minimum(length, chunk) * _ops_per_row(kernel, rest), width)
    with b.tasks(count_points(outer), ceil_div(length, chunk), cycles=cycles) as (i, piece):
        vectors = b.vectors(piece_length(length, piece, chunk, width), width, group)
        if _joins_short_parts(kernel, inner, min(chunk, MOST_SPELLED_OUT * width)):
            vectors = (b.lanes(n, width, length - n) for n in range(0, length.evaluate({}), width))
        for lanes in vectors:
            point = unflatten(i, outer) | unflatten(piece * chunk + lanes.position, inner)
            body = _reduce(f.at(point, lanes), kernel)
            with b.loop(count_points(rest), "j") as j:
                body.at(unflatten(j, rest)).store_result()


def _joins_short_parts(kernel: KernelOp, inner: list[SSAValue], longest: int) -> bool:
    """As rotary embeddings do. A vector at a known place reads one part, and needs no gather."""
    if len(inner) != 1 or not 0 < (count_points(inner).constant or 0) <= longest:
        return False
    axes = Axes()
    along = axes[inner[0]]
    return not kernel.reductions and any(
        isinstance(x, Call) and x.function in ("min", "max") and Expr.of(x).depends_on(along)
        for load in kernel.loads()
        for x in axes.offset(load).atoms()
    )


def _reduce(body: Body, kernel: KernelOp) -> Body:
    """Emit the reductions here, so that inner loops find them done."""
    for reduction in kernel.reductions:
        body.given(reduction.result, body[reduction.result])
    return body


def _are_short(kernel: KernelOp, rows: list[SSAValue]) -> bool:
    """Whether no reduction could fill a vector, as in a pooling window, while the rows might."""
    runs = (
        split_for_vectors(reduction, list(reduction.axes))[1] for reduction in kernel.reductions
    )
    longest = reduce(maximum, map(count_points, runs), Expr())
    return not kernel.reductions or (
        at_most(longest, SHORT) and not at_most(count_points(rows), longest)
    )


def _neighbouring_rows_are_adjacent(kernel: KernelOp, rows: list[SSAValue]) -> bool:
    """Whether more of the reductions' loads are contiguous from row to row than along a row."""
    axes, votes = Axes(), 0
    for reduction in kernel.reductions:
        along = proper_axes(reduction)[-1:]
        for load in (op for op in reduction.walk() if isinstance(op, LoadOp)):
            offset = axes.offset(load)
            votes += sum(offset.stride(axes[axis]) == 1 for axis in rows[-1:])
            votes -= sum(offset.stride(axes[axis]) == 1 for axis in along)
    return votes > 0


def _ops_per_row(kernel: KernelOp, rest: list[SSAValue]) -> Expr:
    def ops(loop: LoopOp) -> int:
        return sum(20 if op.dialect_name() in ("math", "native") else 1 for op in loop.block.ops)

    reduced = (product(reduction.extents) * ops(reduction) for reduction in kernel.reductions)
    return sum(reduced, count_points(rest) * ops(kernel))
