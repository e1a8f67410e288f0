"""Rewrites for lookups whose positions are known at compile time."""

import numpy as np
from xdsl.dialects import arith
from xdsl.dialects.builtin import IntegerAttr, i64
from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern

from ....dialects.index import Expr, Shape, at_most, lies_within
from ....dialects.kernel import ContractOp, IndexOp, LoadOp, MapOp, PositionOp
from ...rewriting import Rewrite
from ...to_kernel.builder import KernelBuilder
from ...to_kernel.scalar import Scalar
from ..axes import Axes
from ..fusion.inlining import all_loads_of
from ..slicing import (
    Replay,
    named_like,
)

# Sums of such numbers cannot wrap round.
_SMALL = 1 << 32


class FoldKnownPosition(Rewrite):
    """x[position(index(i)), j]  ->  x[i, j], as in `x[torch.arange(n), last]`."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, load: LoadOp, rewriter: PatternRewriter) -> None:
        axes, known = Axes(), dict[SSAValue, Expr]()
        for axis in load.axes:
            if isinstance(op := axis.owner, PositionOp):
                if (expr := _as_expr(op.value, axes)) is not None and lies_within(expr, op.extent):
                    known[axis] = expr
        if known:
            index = load.index({axis: known.get(axis, axes[axis]) for axis in load.axes})
            rewriter.replace(load, load.redirected(load.source, index, axes.by_variable))


def _as_expr(value: SSAValue, axes: Axes) -> Expr | None:
    """An i64 as an index expression, if it is a sum of indices and small constants."""
    match op := value.owner:
        case IndexOp():
            return op.index(axes)[0]
        case arith.ConstantOp(value=IntegerAttr(value=number)) if abs(number.data) < _SMALL:
            return Expr.of(number.data) if value.type == i64 else None
        case arith.AddiOp():
            lhs, rhs = _as_expr(op.lhs, axes), _as_expr(op.rhs, axes)
            return None if lhs is None or rhs is None else lhs + rhs
        case arith.SelectOp() if isinstance(test := op.cond.owner, arith.CmpiOp):
            lhs, rhs = _as_expr(test.lhs, axes), _as_expr(test.rhs, axes)
            is_less = arith.CMPI_COMPARISON_OPERATIONS[test.predicate.value.data] == "slt"
            if is_less and lhs is not None and rhs is not None and at_most(rhs, lhs):
                return _as_expr(op.rhs, axes)
    return None


class NarrowToTable(Rewrite):
    """t = map (i < 512) { f(i) }, t[at[j]]  ->  t = map (i < 255) { f(i + 9) }, t[at[j] - 9]

    A constant table of relative positions reaches only part of the tensor in a short sequence.
    """

    @op_type_rewrite_pattern
    def match_and_rewrite(self, kernel: MapOp, rewriter: PatternRewriter) -> None:
        load = next(iter(all_loads_of(kernel)), None)
        if load is None or load.padded or not kernel.result.has_one_use() or kernel.convolution:
            return
        axes = Axes()
        lookup = next((x.owner for x in load.axes if (axes[x],) == load.index(axes)[-1:]), None)
        if not isinstance(kernel.product, ContractOp) or not isinstance(lookup, PositionOp):
            return
        table, extent = lookup.value.owner, kernel.extents[-1].constant
        if not isinstance(table, LoadOp) or table.padded:
            return
        if (positions := self.weights.of(table.source)) is None or not positions.size or not extent:
            return
        first, end = int(positions.min()), int(positions.max()) + 1
        if not 0 <= first < end <= extent == lookup.extent or end - first == extent:
            return
        b = KernelBuilder(rewriter, kernel)

        def element(*index: Expr) -> Scalar:
            point = zip(kernel.axes, (*index[:-1], index[-1] + first), strict=True)
            return Replay(b, dict(point)).result_of(kernel)

        narrow = named_like(b.map([*kernel.extents[:-1], end - first], element), kernel)
        *outer, _ = load.index(b.inside(load))
        at = _as_affine(positions - first, table.index(b.axes))
        if at is None:
            at = b.position(b.wrap(lookup.value) - first, Expr.of(end - first))
        rewriter.replace(load, [], [narrow[*outer, at].value])
        self.report(kernel, f"computed at the {end - first} of {extent} positions that are read")


def _as_affine(table: np.ndarray, index: Shape) -> Expr | None:
    """The element at `index` as an expression, if each axis of the table has one even step."""
    element = Expr.of(int(table.flat[0]))
    for axis, at in enumerate(index):
        if len(steps := np.unique(np.diff(table, axis=axis))) > 1:
            return None
        element += at * int(steps.sum())
    return element
