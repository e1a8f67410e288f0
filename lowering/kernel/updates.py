"""update-in-place: an input or a state of which only a part changes, such as a key-value cache.

plan-memory lets a chain of scatters work in the memory that it is written to. This pass makes such
chains out of writes through views, and moves what could refuse the call ahead of them.
"""

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr, i64
from xdsl.ir import Operation, OpResult
from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint

from ...dialects.graph import FuncOp, ops_in
from ...dialects.index import Expr, flatten, product, unflatten
from ...dialects.kernel import AttentionOp, IndexOp, LoadOp, MapOp, ScatterOp
from ...dialects.tensor import shape_of
from ..rewriting import Rewrite, RewritePass
from .axes import Axes
from .memory.buffer_assignment import may_fail, updates_of
from .slicing import free_values


class UpdateThroughView(Rewrite):
    """part = map (j) { x[2, j] }, new = scatter over part { [p], v },
    scatter (j) over x { [2, j], new[j] }  ->  scatter over x { [2, p], v }
    """

    @op_type_rewrite_pattern
    def match_and_rewrite(self, outer: ScatterOp, rewriter: PatternRewriter) -> None:
        destination, copied = (value.owner for value in outer.yielded)
        if outer.base is None or outer.mode.data != "distinct" or not isinstance(copied, LoadOp):
            return
        inner = copied.source.owner
        if not isinstance(inner, ScatterOp) or inner.base is None or copied.padded:
            return
        view, position = inner.base.owner, inner.yielded[0].owner
        if not isinstance(view, MapOp) or (source := view.only_load) is None or source.padded:
            return
        if source.source is not outer.base or not isinstance(position, IndexOp):
            return
        if inner.parent is not outer.parent or not inner.result.has_one_use():
            return self.decline(outer, "the updated part is also used by itself")
        assert isinstance(destination, IndexOp)
        axes, whole = Axes(), shape_of(outer.base)

        def place_of(offset: Expr) -> Expr:
            point = zip(view.axes, unflatten(offset, view.extents), strict=True)
            return flatten(source.index(dict(point)), whole)

        is_all = product(outer.extents) == inner.result.type.elements
        is_all &= axes.offset(copied) == axes.position(outer.axes)
        if (
            not is_all
            or flatten(axes.behind(copied, view, source), whole) != destination.index(axes)[0]
        ):
            return self.decline(outer, "the updated part does not go back where it came from")

        moved = IndexOp.at([place_of(position.index(axes)[0])], axes.by_variable, i64)
        assert inner.block.last_op is not None
        rewriter.insert(moved, InsertPoint.before(inner.block.last_op))
        inner.block.last_op.operands[0] = moved.result
        block = inner.body.detach_block(0)
        direct = ScatterOp.into(outer.base, inner.extents, block, mode=inner.mode)
        direct.location = inner.location
        rewriter.replace(outer, direct)
        rewriter.erase(inner)


class UpdateInPlace(RewritePass):
    name = "update-in-place"
    REWRITES = (UpdateThroughView,)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not (function := FuncOp.of(op)).writes:
            return
        super().apply(ctx, op)
        updates = {scatter for write in function.writes for scatter in updates_of(write)}
        _check_first(function, updates)
        for attention in (x for x in function.walk() if isinstance(x, AttentionOp)):
            if {attention.rhs.source.owner, attention.similarity.rhs.source.owner} <= updates:
                attention.cached = UnitAttr()


def _check_first(function: FuncOp, updates: set[ScatterOp]) -> None:
    """Hoist the ops that may fail above the first update, so that a refused call writes nothing."""
    ops, needed = list(function.block.ops), set[Operation]()
    for op in reversed(ops):
        inner = (x for region in op.regions for x in ops_in(region.block))
        if op in needed or may_fail(op) or any(map(may_fail, inner)):
            needed.update([op], (x.op for x in free_values(op) if isinstance(x, OpResult)))
    first = next((n for n, op in enumerate(ops) if op in updates and op not in needed), len(ops))
    for op in filter(needed.__contains__, ops[first:]):
        op.detach()
        function.block.insert_op_before(op, ops[first])
