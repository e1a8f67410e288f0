"""Inlines a producer kernel into its consumers, with the checks that all fusion passes share."""

from collections.abc import Iterable

from xdsl.context import Context
from xdsl.dialects.builtin import LocationAttr, ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter
from xdsl.transforms.common_subexpression_elimination import cse

from ....dialects.graph import FuncOp, RepeatOp, ops_in
from ....dialects.index import MOST_CALLS, Expr, Shape, at_most, count_calls
from ....dialects.kernel import (
    IndexingOp,
    KernelOp,
    LoadOp,
    LoopOp,
    MapOp,
    PositionOp,
    ProductOp,
    ReduceOp,
    SortOp,
    YieldOp,
    kernel_of,
)
from ....dialects.source import location_of, sources_in, sources_within
from ...rewriting import RewritePass
from ..axes import Axes, count_points, row_axes

# Larger bodies spill registers, and the cap keeps the time to fuse a long chain linear.
MOST_OPS_IN_A_KERNEL = 160


class FusionPass(RewritePass):
    def apply(self, ctx: Context, op: ModuleOp) -> None:
        super().apply(ctx, op)
        for kernel in ops_in(FuncOp.of(op).block):
            if isinstance(kernel, KernelOp):
                cse(kernel)


def loads_of(producer: MapOp) -> list[LoadOp]:
    """The loads of `producer` that can be inlined. Padded ones cannot: no formula holds there."""
    return [load for load in all_loads_of(producer) if not load.padded and nests(producer, load)]


def nests(producer: MapOp, load: LoadOp) -> bool:
    """Whether the producer's index expressions stay short once that of `load` is substituted."""
    if not (inner := count_calls(load.exprs.data)):
        return True
    indexing = (op for op in producer.walk() if isinstance(op, IndexingOp))
    outer = max((count_calls(op.exprs.data) for op in indexing), default=0)
    return not outer or (max(inner, outer) <= MOST_CALLS and inner * outer <= 8 * MOST_CALLS)


def all_loads_of(producer: KernelOp) -> list[LoadOp]:
    return [use.operation for use in producer.results[0].uses if isinstance(use.operation, LoadOp)]


def sole_consumer(producer: MapOp) -> KernelOp | None:
    """The kernel that reads `producer`, if nothing else does, the graph's caller included.

    A sort, or a kernel in an inner loop, does not count: it would compute the formula many times.
    """
    consumers = {kernel_of(use.operation) for use in producer.result.uses}
    consumer = consumers.pop() if len(consumers) == 1 else None
    if consumer is None or isinstance(consumer, SortOp):
        return None
    if loads_of(producer) != all_loads_of(producer):
        return None
    return consumer if _loop_around(consumer) is _loop_around(producer) else None


def _loop_around(op: Operation) -> RepeatOp | None:
    parent = op.parent_op()
    return parent if parent is None or isinstance(parent, RepeatOp) else _loop_around(parent)


def count_ops(kernel: Operation) -> int:
    return sum(1 for _ in kernel.walk())


def fits_into(producer: MapOp, consumer: KernelOp, copies: int = 1) -> bool:
    """Whether `copies` of `producer` can be inlined without making `consumer` too large.

    A padded copy is never inlined, and is left for fold-padding.
    """
    if any(load.padded for load in producer.loads()):
        return False
    return copies * count_ops(producer) + count_ops(consumer) <= MOST_OPS_IN_A_KERNEL


def count_indices(loads: Iterable[LoadOp]) -> int:
    axes = Axes()
    return len({load.index(axes) for load in loads})


def product_fed_by(load: LoadOp) -> ProductOp | None:
    """The product that takes this load as a factor. A factor has to stay a plain load."""
    for use in load.result.uses:
        if isinstance(use.operation, YieldOp):
            if isinstance(parent := use.operation.parent_op(), ProductOp):
                return parent
    return None


def reads_once(load: LoadOp) -> bool:
    """Whether the load runs no more often than its tensor has elements."""
    axes: list[SSAValue] = []
    loop, in_reduction = load.parent_op(), False
    while isinstance(loop, LoopOp):
        # A reduction runs once for each row, and not for each element of the result.
        axes += row_axes(loop) if in_reduction and isinstance(loop, MapOp) else loop.axes
        loop, in_reduction = loop.parent_op(), isinstance(loop, ReduceOp)
    return at_most(count_points(axes), load.source_type.elements)


def inline(producer: MapOp, loads: Iterable[LoadOp], rewriter: PatternRewriter) -> None:
    """Replace `loads` by the producer's formula. Loads of one element share one copy."""
    chosen = set(loads)
    for consumer in {kernel_of(load) for load in chosen}:
        assert consumer is not None
        axes = Axes()
        copies: dict[tuple[Block | None, Shape], SSAValue] = {}
        for load in filter(chosen.__contains__, consumer.loads()):
            anchor, index = _outermost_place(load, consumer), load.index(axes)
            if (anchor.parent, index) not in copies:
                copy = BodyCopy(axes, dict(zip(producer.axes, index, strict=True)))
                *ops, terminator = copy.block(producer.block)
                assert anchor.parent is not None
                anchor.parent.insert_ops_before(ops, anchor)
                copies[anchor.parent, index] = terminator.operands[0]
                terminator.drop_all_references()
                if (source := producer.only_load) is not None:
                    ops[0].location = location_through(producer, source, load)
            rewriter.replace(load, [], [copies[anchor.parent, index]])
    if not producer.result.uses:
        rewriter.erase(producer)


def location_through(view: MapOp, source: LoadOp, load: LoadOp) -> LocationAttr:
    """The source location for `load` once `view` is inlined into it.

    A view that only finishes an operator, as after a convolution, is not attributed to its reader.
    """
    maker = source.source.owner
    done = sources_within(maker) if isinstance(maker, KernelOp) else []
    own = [x for x in sources_within(view) if x not in done]
    return location_of([*sources_in(load.location), *own]) if own else load.location


def _outermost_place(load: LoadOp, kernel: KernelOp) -> Operation:
    """The op to insert before, outside every reduction whose axes the load does not use."""
    anchor: Operation = load
    needed = {
        axis.owner if isinstance(axis.owner, Block) else axis.owner.parent for axis in load.axes
    }
    while anchor.parent not in needed and (parent := anchor.parent_op()) not in (kernel, None):
        assert parent is not None
        anchor = parent
    return anchor


class BodyCopy:
    """Copies a body, with an expression over the consumer's axes in place of each of its own."""

    def __init__(self, axes: Axes, meaning: dict[SSAValue, Expr]) -> None:
        self.axes = axes
        self.meaning = meaning
        self.values: dict[SSAValue, SSAValue] = {}

    def block(self, block: Block) -> list[Operation]:
        return [self.op(op) for op in block.ops]

    def op(self, op: Operation) -> Operation:
        if isinstance(op, IndexingOp):
            tensors = [op.source] if isinstance(op, LoadOp) else []
            index = op.index(self.meaning)
            copy = op.at(index, self.axes.by_variable, op.results[0].type, *tensors)
            copy.properties = op.properties | copy.properties
        elif isinstance(op, LoopOp):
            body = Block(arg_types=op.block.arg_types)
            for old, new, extent in zip(op.axes, body.args, op.extents, strict=True):
                new.name_hint = old.name_hint
                self.meaning[old] = self.axes.declare(new, extent)
            body.add_ops(self.block(op.block))
            copy = op.over(op.extents, body, op.result_types, **op.properties)
            if isinstance(op, ReduceOp):
                copy.operands = [self.values[x] for x in op.operands]
        else:
            copy = op.clone_without_regions(self.values)
        copy.location = op.location
        self.values.update(zip(op.results, copy.results, strict=True))
        if isinstance(op, PositionOp):
            self.meaning[op.result] = self.axes[copy.results[0]]
        return copy
