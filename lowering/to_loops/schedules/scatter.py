"""The schedule for scatters to positions from data.

Updates to one element are applied in their order, and by one task, so the result has the bits of
the serial loop. All else is free: two updates that differ along an *independent* axis, one that
is also an index of the destination, cannot meet.

    for batch, part in tasks:                 the leading independent axes
      for update in order:
        if this part owns the update's position:
          for columns in vectors:             the trailing independent axes
            out[batch, position, columns] += value

If each column has a position of its own, the loops are scalar, and the parts divide the columns.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import takewhile
from typing import Self

from xdsl.dialects import arith
from xdsl.dialects.builtin import i64
from xdsl.ir import SSAValue

from ....dialects import index
from ....dialects.index import Expr, ceil_div, maximum, minimum
from ....dialects.kernel import IndexOp, PositionOp, ScatterOp, TensorOp
from ....dialects.tensor import DType
from ...kernel.axes import Axes, Point, axes_behind, count_points, extent_of, proper_axes, unflatten
from ...target.cpu import Target
from ..builder import INDEX
from ..tasks import THREADS, Tasks
from .body import VECTORS_IN_FLIGHT, Body, split_for_vectors
from .combiners import Combiner
from .function import KernelFunction
from .schedule import Schedule

# A part lists its own among so many updates, and then applies those.
UPDATES_LISTED = 512
# Each part looks at every position, so there are no more than these for each vector of a slice.
PARTS_PER_VECTOR = 2
# With fewer scalar columns in a part, threads would mostly write to each other's cache lines.
FEWEST_COLUMNS = 64


@dataclass(frozen=True)
class ScatterAxes:
    """A scatter's axes, by whether the updates along them can meet."""

    batch: list[SSAValue]
    ordered: list[SSAValue]
    columns: list[SSAValue]
    moves_slices: bool = False
    """Whether all columns of an update share its positions."""
    key: SSAValue | None = None
    """A position that is equal for any two updates that meet."""

    @staticmethod
    def of(scatter: TensorOp) -> ScatterAxes:
        axes, names, place = proper_axes(scatter), Axes(), scatter.yielded[0].owner
        if not isinstance(place, IndexOp):
            return ScatterAxes([], axes, [])
        destination = index.unflatten(place.index(names)[0], scatter.result.type.shape)

        def is_independent(axis: SSAValue) -> bool:
            return any((at - names[axis]).is_size for at in destination)

        positions = [axis for axis in place.axes if isinstance(axis.owner, PositionOp)]
        indexing = set[SSAValue]().union(*map(axes_behind, positions))
        columns = list(takewhile(is_independent, reversed(axes)))[::-1]
        if shared := list(takewhile(lambda axis: axis not in indexing, reversed(columns))):
            columns = shared[::-1]
        rest = axes[: len(axes) - len(columns)]
        batch = list(takewhile(is_independent, rest))
        key = next(filter(is_independent, positions), None)
        return ScatterAxes(batch, rest[len(batch) :], columns, bool(shared), key)


@dataclass(frozen=True, kw_only=True)
class Scatter(Schedule):
    name = "scatter"

    @classmethod
    def applies_to(cls, kernel: TensorOp) -> bool:
        return isinstance(kernel, ScatterOp) and kernel.mode.data != "distinct"

    @classmethod
    def select(cls, kernel: TensorOp, target: Target, width: int | None) -> tuple[Self, str]:
        moved = "a slice" if ScatterAxes.of(kernel).moves_slices else "an element"
        return cls(), f"each update is {moved}, and those that meet stay in order"

    def tasks(self, kernel: TensorOp, target: Target) -> Tasks:
        roles = ScatterAxes.of(kernel)
        batch, steps = count_points(roles.batch), count_points(roles.columns)
        most = steps // FEWEST_COLUMNS
        if roles.moves_slices:
            most = steps // target.lanes() * PARTS_PER_VECTOR * (roles.key is not None)
            steps = ceil_div(steps, target.lanes())
        cycles = count_points(roles.ordered) * steps * target.machine.latency
        parts = maximum(minimum(ceil_div(THREADS, batch), minimum(most, cycles // self.grain)), 1)
        return Tasks((batch, parts), cycles // parts)

    def emit(self, f: KernelFunction) -> None:
        """Emits the updates. The output holds the base already."""
        b, roles, parts = f.b, ScatterAxes.of(f.tensor), f.grid[1]
        with f.each_task() as (batch, part):
            point = unflatten(batch, roles.batch)
            if not roles.moves_slices:
                columns = count_points(roles.columns)
                first, count = _share(f, columns, part, parts)
                with _in_order(f, roles.ordered) as update, b.loop(count, "column") as j:
                    column = unflatten(b.let(first + j, columns), roles.columns)
                    _update(f.at(point | update | column))
                return
            outer, inner = split_for_vectors(f.kernel, roles.columns)
            updates = _in_order(f, roles.ordered) if parts == 1 else _owned(f, roles, point, part)
            with updates as update, b.loop(count_points(outer)) as i:
                for lanes in b.vectors(count_points(inner), f.target.lanes(), VECTORS_IN_FLIGHT):
                    column = unflatten(i, outer) | unflatten(lanes.position, inner)
                    _update(f.at(point | update | column, lanes))


def _share(f: KernelFunction, extent: Expr, part: Expr, parts: Expr) -> tuple[Expr, Expr]:
    """The start and the length of one of `parts` equal ranges of an extent."""
    if parts == 1:
        return Expr(), extent
    first, end = (f.b.let(extent * n // parts, extent + 1) for n in (part, part + 1))
    return first, f.b.let(end - first, extent + 1)


@contextmanager
def _in_order(f: KernelFunction, axes: Sequence[SSAValue]) -> Iterator[Point]:
    with ExitStack() as loops:
        yield {axis: loops.enter_context(f.b.loop(extent_of(axis))) for axis in axes}


@contextmanager
def _owned(f: KernelFunction, roles: ScatterAxes, batch: Point, part: Expr) -> Iterator[Point]:
    """A loop over the updates whose key lies in this part's range, in order.

    They are first listed without a branch, since one on random positions would be mispredicted.
    """
    b, key, updates = f.b, roles.key, count_points(roles.ordered)
    assert key is not None
    lowest, span = map(b.index, _share(f, extent_of(key), part, f.grid[1]))
    listed = b.scratch(INDEX, UPDATES_LISTED, "owned")
    with b.loop(ceil_div(updates, UPDATES_LISTED), "block") as block:
        first = block * UPDATES_LISTED

        def consider(n: Expr, found: Sequence[SSAValue]) -> list[SSAValue]:
            update = b.let(first + n, updates)
            position = f.at(batch | unflatten(update, roles.ordered))[key]
            b.store(b.index(update), listed, b.bind(found[0], UPDATES_LISTED))
            is_own = b.apply(
                arith.ExtUIOp, b.compare("ult", b.sub(position, lowest), span), result=i64
            )
            return [b.add(found[0], b.apply(arith.IndexCastOp, is_own, result=INDEX))]

        (found,) = b.fold(minimum(updates - first, UPDATES_LISTED), [b.index(0)], consider)
        with b.loop(b.bind(found, UPDATES_LISTED + 1), "update") as n:
            yield unflatten(b.bind(b.load(listed, n), updates), roles.ordered)


def _update(body: Body) -> None:
    b, scatter = body.scope.b, body.scope.kernel
    assert isinstance(scatter, ScatterOp)
    (output, offset), value = body.place_of(None), body[scatter.yielded[1]]
    if scatter.mode.data != "set":
        old = b.load(output, offset, body.lanes)
        old = b.compare("ne", old, 0) if scatter.result.type.dtype is DType.bool else old
        value = Combiner.of(scatter.mode.data, scatter.yielded[1].type).join(b, old, value)
    b.store(value, output, offset, body.lanes)
