"""A kernel's axes as the loops that its accesses walk by fixed strides.

An axis that a reshape has joined, which shows as `div` and `mod` in an index, is split again. Then
neighbours that every access walks as one are merged.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from ....dialects import index
from ....dialects.index import Call, Expr, Var
from ....dialects.kernel import IndexOp, LoadOp, TensorOp
from ...kernel.axes import Axes, Point, proper_axes
from .body import result_offset


@dataclass(frozen=True)
class Nest:
    kernel: TensorOp
    loops: Sequence[Expr]
    """The variable of each loop, from the outermost."""
    point: Axes
    """Each axis of the kernel in terms of those variables."""

    @staticmethod
    def of(kernel: TensorOp) -> Nest:
        point = Axes()
        nest = Nest(kernel, [point[axis] for axis in proper_axes(kernel)], point)
        for change in (Nest._split, Nest._merged):
            while changed := change(nest):
                nest = changed
        return nest

    def at(self, values: dict[Expr, Expr]) -> Point:
        """The kernel's point where each loop has the given value."""
        known = {variable_of(loop): value for loop, value in values.items()}
        return {axis: self.point[axis].substitute(known) for axis in self.kernel.axes}

    @property
    def result_offset(self) -> Expr:
        return result_offset(self.kernel, self.point)

    def _offsets(self) -> Iterator[Expr]:
        yield self.result_offset
        for op in self.kernel.walk():
            if isinstance(op, LoadOp):
                yield self.point.offset(op)
            elif isinstance(op, IndexOp):
                yield op.index(self.point)[0]

    def _split(self) -> Nest | None:
        calls = (x for offset in self._offsets() for x in offset.atoms() if isinstance(x, Call))
        for call in (x for x in calls if x.function in ("div", "mod") and x.lhs in self.loops):
            count, rest = divmod(extent_of(loop := call.lhs), call.rhs)
            if rest == 0 and call.rhs.is_size and 1 not in (count, call.rhs):
                high, low = index.axis(f"{loop}h", count), index.axis(f"{loop}l", call.rhs)
                return self._with({loop: high * call.rhs + low}, [high, low])
        return None

    def _merged(self) -> Nest | None:
        offsets = list(self._offsets())
        for outer, inner in pairwise(self.loops):
            strides, length = (
                [(x.stride(outer), x.stride(inner)) for x in offsets],
                extent_of(inner),
            )
            if all(step is not None and jump == step * length for jump, step in strides):
                both = index.axis(f"{outer}m", extent_of(outer) * length)
                return self._with({outer: both // length, inner: both % length}, [both])
        return None

    def _with(self, meaning: dict[Expr, Expr], loops: Sequence[Expr]) -> Nest:
        """The nest with `loops` in the place of some neighbours, whose `meaning` is given."""
        first, point = self.loops.index(next(iter(meaning))), Axes()
        point.update(self.point | self.at(meaning))
        changed = [*self.loops[:first], *loops, *self.loops[first + len(meaning) :]]
        return Nest(self.kernel, changed, point)


def variable_of(loop: Expr) -> Var:
    return loop.variables[0]


def extent_of(loop: Expr) -> Expr:
    extent = variable_of(loop).extent
    assert extent is not None
    return extent
