"""Analysis of a kernel's loops: what its axes stand for, and what depends on which."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from xdsl.dialects import arith
from xdsl.dialects.builtin import IntegerAttr
from xdsl.ir import Block, BlockArgument, SSAValue

from ...dialects import index, native
from ...dialects.index import Expr, Index, Shape, Var
from ...dialects.kernel import AttentionOp, IndexOp, KernelOp, LoadOp, LoopOp, PositionOp, ReduceOp

# The attention schedule keeps a block of queries and of results on the stack.
LARGEST_FUSED_HEAD = 512
# The depthwise schedule has code for each input channel of a group.
WIDEST_DEPTHWISE_GROUP = 8

Point: TypeAlias = dict[SSAValue, Expr]
"""The index expression for each axis."""


def extent_of(axis: SSAValue) -> Expr:
    if isinstance(axis.owner, PositionOp):
        return axis.owner.extent
    assert isinstance(axis, BlockArgument)
    loop = axis.block.parent_op()
    assert isinstance(loop, LoopOp)
    return loop.extents[axis.index]


def count_points(axes: Iterable[SSAValue]) -> Expr:
    return index.product(map(extent_of, axes))


def unflatten(position: Index, axes: Sequence[SSAValue]) -> dict[SSAValue, Expr]:
    """The index of each of `axes` at `position`, when they are run as a single loop."""
    return dict(zip(axes, index.unflatten(position, list(map(extent_of, axes))), strict=True))


def proper_axes(loop: LoopOp) -> list[SSAValue]:
    """The loop's axes without those of extent 1, which are always 0 and appear in no index."""
    return [axis for axis, extent in zip(loop.axes, loop.extents, strict=True) if extent != 1]


class Axes(dict[SSAValue, Expr]):
    """Gives each axis a variable, on first use, so that its loads can be reasoned about."""

    def __init__(self) -> None:
        self.by_variable: dict[Var, SSAValue] = {}

    def __missing__(self, axis: SSAValue) -> Expr:
        return self.declare(axis, extent_of(axis))

    def declare(self, axis: SSAValue, extent: Expr) -> Expr:
        self[axis] = expr = index.axis(f"axis{len(self)}.", extent)
        self.by_variable.update(dict.fromkeys(expr.variables[:1], axis))
        return expr

    def declare_block(self, block: Block, extents: Shape) -> Shape:
        return tuple(map(self.declare, block.args, extents))

    def position(self, axes: Sequence[SSAValue]) -> Expr:
        """The counter of `axes` when they are run as a single loop."""
        return index.flatten([self[axis] for axis in axes], list(map(extent_of, axes)))

    def behind(self, load: LoadOp, view: LoopOp, source: LoadOp) -> Shape:
        """The index at which `source`, a load in `view`, reads what `load` takes from the view."""
        return source.index(dict(zip(view.axes, load.index(self), strict=True)))

    def offset(self, load: LoadOp) -> Expr:
        return index.flatten(load.index(self), load.source_type.shape)


def axes_behind(value: SSAValue) -> set[SSAValue]:
    """The axes that `value` varies along. A reduction does not vary along its own."""
    found: set[SSAValue] = set()
    reduced: set[SSAValue] = set()
    seen, pending = {value}, [value]
    while pending:
        owner = (current := pending.pop()).owner
        if isinstance(owner, Block):
            found.add(current)
            continue
        if isinstance(owner, LoopOp):
            reduced.update(owner.axes)
            sources = (*owner.yielded, *(owner.operands if isinstance(owner, ReduceOp) else ()))
        else:
            sources = owner.axes if isinstance(owner, LoadOp) else owner.operands
        pending += [source for source in sources if source not in seen]
        seen.update(sources)
    return found - reduced


def compared_indices(condition: SSAValue, point: Point) -> tuple[Expr, Expr] | None:
    """`a` and `b`, if the condition is `a < b` on expressions over sizes and axes."""

    def expression(value: SSAValue) -> Expr | None:
        match value.owner:
            case IndexOp(axes=axes) as op if all(isinstance(x, BlockArgument) for x in axes):
                return op.index(point)[0]
            case arith.ConstantOp(value=IntegerAttr(value=number)):
                return Expr.of(number.data)
        return None

    test = condition.owner
    if not isinstance(test, arith.CmpiOp):
        return None
    if native.PREDICATES[test.name][test.predicate.value.data] != "slt":
        return None
    lhs, rhs = expression(test.lhs), expression(test.rhs)
    return None if lhs is None or rhs is None else (lhs, rhs)


def usual_steps(reduction: ReduceOp) -> Expr:
    """How many values a reduction combines. Segments are taken to share their axis equally."""
    steps = index.product(reduction.extents)
    if reduction.first is None:
        return steps
    return index.ceil_div(steps, count_points(axes_behind(reduction.first)))


def row_axes(kernel: KernelOp) -> list[SSAValue]:
    """The axes that the kernel's reductions vary along. Each point of them is one row."""
    varying = set().union(*(axes_behind(reduction.result) for reduction in kernel.reductions))
    return [axis for axis in kernel.axes if axis in varying]


def fits_a_head(extent: Expr) -> bool:
    return 0 < (extent.constant or 0) <= LARGEST_FUSED_HEAD


@dataclass(frozen=True)
class ProductAxes:
    """A product kernel's axes, grouped as the batch, rows and columns of a batched matmul."""

    batch: list[SSAValue]
    rows: list[SSAValue]
    columns: list[SSAValue]

    @staticmethod
    def of(kernel: KernelOp) -> ProductAxes:
        product = kernel.product
        assert product is not None
        left, right = map(axes_behind, product.yielded[:2])
        if isinstance(product, AttentionOp):
            right |= axes_behind(product.similarity.rhs.result)  # all rows share the keys too
        axes = proper_axes(kernel)
        columns = [axis for axis in axes if axis in right and axis not in left]
        while isinstance(product, AttentionOp) and not fits_a_head(count_points(columns)):
            del columns[0]  # values that share their queries and keys
        return ProductAxes(
            batch=[axis for axis in axes if axis in right and axis not in columns],
            rows=[axis for axis in axes if axis not in right],
            columns=columns,
        )

    @property
    def extents(self) -> tuple[Expr, Expr, Expr]:
        return count_points(self.batch), count_points(self.rows), count_points(self.columns)

    def at(self, batch: Index, row: Index = 0, column: Index = 0) -> dict[SSAValue, Expr]:
        return (
            unflatten(batch, self.batch)
            | unflatten(row, self.rows)
            | unflatten(column, self.columns)
        )


def is_depthwise(kernel: KernelOp) -> bool:
    """Whether it is a convolution in which each channel reads only a few, those of its group."""
    convolution = kernel.convolution
    if convolution is None or not index.at_most(convolution.extents[-1], WIDEST_DEPTHWISE_GROUP):
        return False
    roles = ProductAxes.of(kernel)
    return bool(roles.batch) and not roles.columns


def innermost_axis(kernel: KernelOp) -> SSAValue | None:
    """The axis along which a convolution's inner loop, or its vectors, walk the input."""
    assert kernel.convolution is not None
    if kernel.convolution.extents[-1] != 1:
        return kernel.convolution.axes[-1]
    return ProductAxes.of(kernel).batch[-1] if is_depthwise(kernel) else None


def channel_stride(offset: Expr, channel: Expr) -> Expr | None:
    """The stride of `offset` along `channel`, or from group to group if several read one input."""
    match [term for term in offset.terms if Expr((term,)).depends_on(channel)]:
        case [((index.Call("div", dividend, _),), stride)] if dividend == channel:
            return Expr.of(stride)
    return offset.stride(channel)
