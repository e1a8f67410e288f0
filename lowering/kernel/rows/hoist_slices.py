"""hoist-slices: a tensor of which one position is read is computed at that position alone.

    t = map (b, s, f) { g(x[b, s, f]) }  ...  t[b, 0, f]
                            ->  t = map (b, 1, f) { g(x[b, 0, f]) }  ...  t[b, 0, f]

That may leave one position of `x` to be read, so the slice moves up until it meets a tensor that is
needed whole, such as an attention's keys. The position may also be looked up, as in
`t[b, last[b], f]`.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, i64
from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from ....dialects.graph import FuncOp
from ....dialects.index import Expr, at_most, lies_within
from ....dialects.kernel import AttentionOp, DotOp, LoadOp, MapOp, PositionOp, ProductOp
from ...compilation import Compilation
from ...rewriting import RewritePass, erase_dead_ops
from ...to_kernel.builder import Tensor
from ...to_kernel.operators.views import replaced
from ...to_kernel.scalar import Scalar
from ..axes import Axes, extent_of
from ..fusion.inlining import all_loads_of
from ..slicing import (
    Replay,
    ancestors,
    builder_before,
    hoist,
    loop_axes_behind,
    may_move,
    named_like,
    outline,
    tensors_behind,
)
from .lookups import FoldKnownPosition, NarrowToTable


@dataclass(frozen=True)
class _Lookup:
    """A position that is looked up, for each index of the dimension `along` or once for all."""

    source: SSAValue
    """A tensor of rank 1 with the positions, or else the value in a body that computes one."""
    along: int | None
    extent: Expr

    @staticmethod
    def of(load: LoadOp, dimension: int) -> _Lookup | None:
        axes = Axes()
        index, shape = load.index(axes), load.source_type.shape
        position = next((x.owner for x in load.axes if axes[x] == index[dimension]), None)
        if not isinstance(position, PositionOp):
            return None
        places = [(axes[x], extent_of(x)) for x in loop_axes_behind(position.value)]
        along = next(
            (n for n, x in enumerate(zip(index, shape, strict=True)) if [x] == places), None
        )
        if places and along is None:
            return None
        at, count = places[0] if places else (Expr(), Expr.of(1))
        table = position.value.owner
        if isinstance(table, LoadOp) and (table.index(axes), table.source_type.shape) == (
            (at,),
            (count,),
        ):
            return _Lookup(table.source, along, position.extent)
        return _Lookup(position.value, along, position.extent)

    @property
    def tensors(self) -> list[SSAValue]:
        return tensors_behind(self.source) if self.source.type == i64 else [self.source]

    def table(self, kernel: MapOp) -> Tensor:
        """The positions as a tensor of rank 1, which is computed before `kernel`."""
        hoist(self.tensors, kernel)
        b = builder_before(kernel)
        if self.source.type != i64:
            return Tensor(b, self.source)
        axes = loop_axes_behind(self.source)
        count = [extent_of(axes[0]) if axes else 1]

        def position(i: Expr) -> Scalar:
            return Replay(b, dict.fromkeys(axes, i))[self.source]

        return named_like(b.map(count, position), kernel, "positions")


class HoistSlices(RewritePass):
    name = "hoist-slices"
    REWRITES = (FoldKnownPosition, NarrowToTable)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        super().apply(ctx, op)
        narrowed: list[MapOp] = []
        for kernel in list(reversed(FuncOp.of(op).block.ops)):
            if isinstance(kernel, MapOp) and (narrow := _narrowed(kernel)) is not kernel:
                narrowed.append(narrow)
        for kernel in narrowed:
            if (product := kernel.product) is not None:
                Compilation.of(ctx).remark(self.name, kernel, True, "computed at one position")
                contract = product.similarity if isinstance(product, AttentionOp) else product
                if contract.lhs.is_lookup:  # a factor must be a plain load
                    outline(contract.lhs.result)
        erase_dead_ops(op)


def _narrowed(kernel: MapOp) -> MapOp:
    """`kernel`, or its replacement with an extent of 1 wherever only one position is read."""
    for dimension in range(len(kernel.extents)):
        if (position := _only_position(kernel, dimension)) is not None:
            kernel = _narrow(kernel, dimension, position)
    return kernel


def _only_position(kernel: MapOp, dimension: int) -> Expr | _Lookup | None:
    loads, extent = all_loads_of(kernel), kernel.extents[dimension]
    if len(loads) != kernel.result.uses.get_length() or extent == 1 or not at_most(1, extent):
        return None
    if kernel.convolution or any(x.padded for x in (*loads, *kernel.loads())):
        return None
    found: set[Expr | _Lookup | None] = set()
    for load in loads:
        at = load.index(Axes())[dimension]
        is_fixed = not at.is_data_dependent and at.is_size and lies_within(at, extent)
        found.add(at if is_fixed else _Lookup.of(load, dimension))
    position = found.pop() if len(found) == 1 else None
    if isinstance(position, _Lookup):
        needed = ancestors(position.tensors)
        if kernel in needed or not all(x.parent is kernel.parent and may_move(x) for x in needed):
            return None
        factors = (op.rhs for op in kernel.walk() if isinstance(op, ProductOp))
        if any(kernel.axes[dimension] in load.axes for load in factors):  # they must stay plain
            return None
    elif isinstance(dot := kernel.product, DotOp) and kernel.axes[dimension] in dot.rhs.axes:
        return None  # its weight is packed before a position that depends on sizes is known
    return position


def _narrow(kernel: MapOp, dimension: int, position: Expr | _Lookup) -> MapOp:
    table = position.table(kernel) if isinstance(position, _Lookup) else None
    b = table.builder if table else builder_before(kernel)

    def element(*index: Expr) -> Scalar:
        at = position
        if isinstance(at, _Lookup):
            assert table is not None
            at = b.position(table[0 if at.along is None else index[at.along]], at.extent)
        point = zip(kernel.axes, replaced(index, dimension, at), strict=True)
        return Replay(b, dict(point)).result_of(kernel)

    narrow = named_like(b.map(replaced(kernel.extents, dimension, 1), element), kernel).value
    for load in all_loads_of(kernel):
        axes = Axes()
        index = replaced(load.index(axes), dimension, Expr())
        Rewriter.replace_op(load, load.redirected(narrow, index, axes.by_variable))
    Rewriter.erase_op(kernel)
    assert isinstance(narrow.owner, MapOp)
    return narrow.owner
