"""write-in-place: the parts of a concatenation of channels are computed straight into it.

choose-layouts splits such a concatenation into one scatter for each part. Once fusion is done, the
kernel behind each part takes the place of its scatter.
"""

from itertools import pairwise

from xdsl.dialects import arith
from xdsl.dialects.builtin import i64
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint

from ....dialects.index import Expr, flatten, product, unflatten
from ....dialects.kernel import (
    AttentionOp,
    IndexOp,
    KernelOp,
    LoadOp,
    MapOp,
    ScatterOp,
    YieldOp,
    kernel_of,
)
from ....dialects.tensor import TensorType
from ...rewriting import Rewrite, RewritePass, other_users
from ...to_kernel.builder import KernelBuilder, Tensor
from ...to_kernel.scalar import Scalar
from ..axes import Axes, compared_indices

# More than one kernel can select from. Other chains of scatters may be thousands long.
_MOST_PARTS = 64


def split_concatenation(kernel: MapOp, rewriter: PatternRewriter) -> SSAValue:
    """Split a concatenation into a scatter for each part, placed as soon as that part exists.

    Returns the tensor that replaces the result of `kernel`, or that result if nothing is split.
    """
    parts = _parts(kernel)
    # A data-dependent size may be known, or checked, only after a part is computed.
    if len(parts) < 2 or kernel.result.type.elements.is_data_dependent:
        return kernel.result
    assert kernel.parent is not None
    times = {op: time for time, op in enumerate(kernel.parent.ops)}

    def place(load: LoadOp) -> Operation:
        source = load.source.owner
        following = source.next_op if isinstance(source, KernelOp) and source in times else None
        return following or kernel

    joined: Tensor | TensorType = kernel.result.type
    rewriter.name_hint = kernel.result.name_hint
    placed = [(place(load), load, first, end) for load, first, end in parts]
    for anchor, load, first, end in sorted(placed, key=lambda part: times[part[0]]):
        rewriter.insertion_point = InsertPoint.before(anchor)
        b = KernelBuilder(rewriter, kernel)

        def update(*i: Expr) -> tuple[list[Expr], Scalar]:
            at = [*i[:-1], i[-1] + first]
            return at, Tensor(b, load.source)[load.index(dict(zip(kernel.axes, at, strict=True)))]

        joined = b.scatter("distinct", joined, (*kernel.extents[:-1], Expr.of(end - first)), update)
    assert isinstance(joined, Tensor)
    rewriter.replace(kernel, [], [joined.value])
    return joined.value


def _parts(kernel: MapOp) -> list[tuple[LoadOp, int, int]]:
    """The loads that a chain of selects chooses from, each with its range of the last axis."""
    value, loads, ends = kernel.yielded[0], [], [kernel.extents[-1].constant or 0]
    while isinstance(select := value.owner, arith.SelectOp):
        loads.append(select.rhs.owner)
        ends.append(_threshold(select.cond, kernel.axes[-1]))
        value = select.lhs
    ranges = list(pairwise([*ends, 0]))
    parts = [
        (load, first, end)
        for load, (end, first) in zip([*loads, value.owner], ranges, strict=True)
        if isinstance(load, LoadOp) and not load.padded and first < end
        if set(load.axes) <= set(kernel.axes)
    ]
    return parts if len(parts) == len(ranges) else []


def _threshold(condition: SSAValue, axis: SSAValue) -> int:
    """`n` if the condition is `axis < n`, and otherwise 0."""
    sides = compared_indices(condition, axes := Axes())
    return sides[1].constant or 0 if sides and sides[0] == axes[axis] else 0


def is_part_of_concatenation(kernel: object) -> bool:
    for _ in range(_MOST_PARTS):
        if not isinstance(kernel, ScatterOp) or kernel.base is None:
            return isinstance(kernel, ScatterOp)
        kernel = kernel.base.owner
    return False


class WritePart(Rewrite):
    """t = map (i, c) { f }, scatter (i, c) { [i, 8 + c], t[i, c] }  ->  scatter { [i, 8 + c], f }

    Other readers of `t`, like the pooling beside a U-Net's skip connection, then read the whole.
    """

    @op_type_rewrite_pattern
    def match_and_rewrite(self, scatter: ScatterOp, rewriter: PatternRewriter) -> None:
        position, copied = (value.owner for value in scatter.yielded)
        if not is_part_of_concatenation(scatter) or scatter.mode.data != "distinct":
            return
        if not isinstance(copied, LoadOp) or not isinstance(part := copied.source.owner, MapOp):
            return
        if part.next_op is not scatter or isinstance(part.product, AttentionOp):
            return
        assert isinstance(position, IndexOp)
        axes = Axes()
        in_order = axes.position(scatter.axes)
        if axes.offset(copied) != in_order or product(part.extents) != product(scatter.extents):
            return self.decline(scatter, "a part is a slice or a permutation, and is copied")
        others = [use.operation for use in part.result.uses if use.operation is not copied]
        shift = _shift(scatter, position) if part.extents == scatter.extents else None
        if others and (shift is None or not all(_reads_in_time(op, scatter) for op in others)):
            readers = other_users([part.result], scatter) or "the concatenation again"
            return self.decline(scatter, f"a part is needed by itself, by {readers}")

        for load in others:
            assert isinstance(load, LoadOp) and shift is not None
            *pixel, channel = load.index(axes)
            index = [*pixel, channel + shift]
            rewriter.replace(load, load.redirected(scatter.result, index, axes.by_variable))
        own = axes.position(part.axes)
        point = dict(zip(scatter.axes, unflatten(own, scatter.extents), strict=True))
        destination = IndexOp.at(position.index(point), axes.by_variable, i64)
        assert part.block.last_op is not None
        rewriter.replace(
            part.block.last_op, [destination, YieldOp(destination.result, *part.yielded)]
        )
        base, block = scatter.base or scatter.result.type, part.body.detach_block(0)
        merged = ScatterOp.into(base, part.extents, block, mode=scatter.mode)
        merged.location = part.location
        rewriter.replace(scatter, merged)
        rewriter.erase(part)


def _shift(scatter: ScatterOp, position: IndexOp) -> int | None:
    """The first channel that `scatter` writes, or None unless it writes a plain channel range."""
    axes, whole = Axes(), scatter.result.type.shape
    if whole[:-1] != scatter.extents[:-1]:
        return None
    shift = position.index(axes)[0] - flatten([axes[axis] for axis in scatter.axes], whole)
    return shift.constant


def _reads_in_time(load: Operation, scatter: ScatterOp) -> bool:
    """Whether `load` runs before the next part is written, and reads no padding among channels."""
    reader = kernel_of(load)
    if not isinstance(load, LoadOp) or reader is None or reader.parent is not scatter.parent:
        return False
    following = (use.operation for use in scatter.result.uses)
    return load.source_type.rank - 1 not in load.unproved(load.index(Axes())) and all(
        op.prev_op is not None and reader.is_before_in_block(op.prev_op)
        for op in following
        if isinstance(op, ScatterOp)
    )


class WriteInPlace(RewritePass):
    name = "write-in-place"
    REWRITES = (WritePart,)
