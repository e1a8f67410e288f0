"""choose-layouts: what is computed from a convolution keeps its channels last.

So the views around convolutions cancel, and images are transposed only where they enter or leave.
"""

from xdsl.ir import Block, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint, Rewriter

from ....dialects.kernel import LoadOp, LoopOp, MapOp, ReduceOp, ScatterOp, kernel_of
from ...compilation import Compilation
from ...rewriting import Rewrite
from ...to_kernel.builder import KernelBuilder, Tensor
from ...to_kernel.operators.views import permuted
from ..axes import Axes, ProductAxes, proper_axes
from ..fusion.inlining import FusionPass, all_loads_of, inline, loads_of
from ..fusion.views import fold_view
from .concatenation import split_concatenation


class FollowChannels(Rewrite):
    """t = map (c, i) { f(x[i, c]) }, t[a, b]  ->  t = map (i, c) { f(x[i, c]) }, t[b, a]"""

    def __init__(self, compilation: Compilation, stage: str) -> None:
        super().__init__(compilation, stage)
        self.images: set[SSAValue] = set()
        """The tensors that have their channels last."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, kernel: MapOp | ScatterOp, rewriter: PatternRewriter) -> None:
        if kernel.convolution:
            self.images.add(kernel.result)
        loads = [load for load in kernel.loads() if load.source in self.images]
        if isinstance(kernel, ScatterOp):  # as between the phases of a transposed convolution
            if loads and _channel_axes(kernel, loads[0]) == proper_axes(kernel)[-1:]:
                self.images.add(kernel.result)
            return
        if kernel.product or not loads:
            return
        if (source := kernel.only_load) and not source.padded:
            if any(not load.padded for load in all_loads_of(kernel)):
                return fold_view(kernel, rewriter)  # or it is a copy that a product asks for
        for reduction in kernel.reductions:
            if inner := [load for load in loads if load.parent is reduction.block]:
                _reorder_reduction(reduction, _channel_axes(reduction, inner[0]), rewriter)
        channels = _channel_axes(kernel, max(loads, key=lambda load: len(load.axes)))
        if not channels or not all_loads_of(kernel):
            return
        if order := _order_ending_in(channels, kernel):
            kernel = _reordered(kernel, order, rewriter)
        self.images.add(joined := split_concatenation(kernel, rewriter))
        if joined is kernel.result:
            fold_view(kernel, rewriter)


class MeetPaddedReader(Rewrite):
    """t = map (c, y, x) { s[y * 8 + x, c] }, padded t[c, y - 1, x - 1]  ->  t = map (y, x, c)

    Padding needs the borders of `t`, so `t` is stored, as when tokens go through a convolution. It
    takes its reader's layout, if it is a copy anyway or is computed along the channels.
    """

    @op_type_rewrite_pattern
    def match_and_rewrite(self, kernel: MapOp, rewriter: PatternRewriter) -> None:
        readers, loads = all_loads_of(kernel), kernel.loads()
        if not loads or len(readers) != 1 or not kernel.result.has_one_use():
            return
        copy = kernel_of(readers[0])
        if not readers[0].padded or not isinstance(copy, MapOp) or not copy.axes:
            return
        axes = Axes()
        places = zip(kernel.axes, readers[0].index(axes), strict=True)
        channels = [axis for axis, at in places if at.depends_on(axes[copy.axes[-1]])]
        if kernel.product:
            suits = ProductAxes.of(kernel).columns == channels
        elif source := kernel.only_load:
            suits = not source.padded
        else:
            suits = _channel_axes(kernel, max(loads, key=lambda load: len(load.axes))) == channels
        if suits and (order := _order_ending_in(channels, kernel)):
            _reordered(kernel, order, rewriter)


def _channel_axes(loop: LoopOp, load: LoadOp) -> list[SSAValue]:
    axes = Axes()
    places = zip(load.index(axes), load.source_type.shape, strict=True)
    last = [position for position, extent in places if extent != 1][-1:]
    return [axis for axis in loop.axes if any(at.depends_on(axes[axis]) for at in last)]


def _order_ending_in(channels: list[SSAValue], loop: LoopOp) -> list[int] | None:
    """The axis order that puts `channels` last, or None if they are last already."""
    if not channels or proper_axes(loop)[-len(channels) :] == channels:
        return None
    return sorted(range(len(loop.axes)), key=lambda n: loop.axes[n] in channels)


def _reorder_reduction(old: ReduceOp, channels: list[SSAValue], rewriter: PatternRewriter) -> None:
    """Move `channels` innermost in a reduction, so that a group norm sums contiguous elements."""
    if order := _order_ending_in(channels, old):
        block = Block(arg_types=old.block.arg_types)
        for argument, axis in zip(block.args, old.axes, strict=True):
            argument.name_hint = axis.name_hint
        arguments = [block.args[order.index(n)] for n in range(len(order))]
        Rewriter.inline_block(old.block, InsertPoint.at_end(block), arguments)
        extents = tuple(old.extents[n] for n in order)
        new = ReduceOp.over(extents, block, old.result_types, combiner=old.combiner)
        new.location = old.location
        rewriter.replace(old, new)


def _reordered(kernel: MapOp, order: list[int], rewriter: PatternRewriter) -> MapOp:
    """Replace `kernel` by one whose axes are in `order`, and return that.

    Readers that need the old layout, such as the caller, get a copy in it.
    """
    rewriter.insertion_point = InsertPoint.after(kernel)
    rewriter.name_hint = kernel.result.name_hint
    users = list(kernel.result.uses)
    new = permuted(Tensor(KernelBuilder(rewriter, kernel), kernel.result), order)
    old = permuted(new, [order.index(n) for n in range(len(order))]).value
    for use in users:
        use.operation.operands[use.index] = old
    inline(kernel, loads_of(kernel), rewriter)
    assert isinstance(new.value.owner, MapOp) and isinstance(old.owner, MapOp)
    fold_view(old.owner, rewriter)
    return new.value.owner


class ChooseLayouts(FusionPass):
    name = "choose-layouts"
    REWRITES = (FollowChannels, MeetPaddedReader)
