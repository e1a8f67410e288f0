"""Rewrites the kernels of sparse tensors, and their readers, to work on packed rows.

Correctness rests on demand.py alone. A kernel that cannot be packed still runs on all tokens, and
what it computes for those that are not needed is never used.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

from xdsl.dialects import arith
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from ....dialects.graph import FuncOp
from ....dialects.index import Expr, Index, maximum
from ....dialects.kernel import AttentionOp, ContractOp, DotOp, KernelOp, LoadOp, MapOp
from ....dialects.source import inherit
from ...to_kernel.builder import KernelBuilder, Tensor
from ...to_kernel.scalar import Scalar
from ..axes import Axes
from ..fusion.inlining import product_fed_by
from ..slicing import Replay, builder_before, named_like
from .demand import Demand, Key, Seed
from .layouts import Layout
from .tokens import Rows


def can_pack(kernel: MapOp, demand: Demand) -> bool:
    """Whether the factors of the kernel's product, if any, are still matrices when packed."""
    layout, product = demand.sparse[kernel.result], kernel.product
    axes = Axes()
    axes.update(zip(kernel.axes, layout.any_index, strict=True))
    sequence, position = demand.batch.any_token

    def is_shared(load: LoadOp, *along: Expr) -> bool:
        offset = axes.offset(load)
        return load.source not in demand.sparse and not any(map(offset.depends_on, along))

    if isinstance(product, AttentionOp):
        rows, keys = product.similarity.lhs, (product.similarity.rhs, product.rhs)
        if (kernel, layout) in demand.attentions:
            fits = all(demand.layout_at(x, layout, at_key=True) for x in keys)
        else:  # as in a cache
            fits = all(is_shared(x, position) for x in keys)
    elif isinstance(product, ContractOp | DotOp):
        rows, fits = product.lhs, is_shared(product.rhs, sequence, position)
    else:
        return product is None
    return fits and demand.layout_at(rows, layout, at_key=False) is not None


class Packer:
    def __init__(self, demand: Demand, rows: Rows) -> None:
        self.demand, self.rows = demand, rows
        self._packed: dict[SSAValue, SSAValue] = {}
        """The packed tensor that replaces each of the graph's."""
        self.in_rows, self._in_batch = cache(self._in_rows), cache(self._unpack)

    def rewrite(self, function: FuncOp, chosen: Sequence[MapOp]) -> None:
        for guard in {x.guard for x in self.demand.seeds if x.guard}:
            if isinstance(guard.op, arith.MulfOp):  # which would let a NaN through
                (b := builder_before(guard.op)).inside(guard.op)
                value, mask = (b.wrap(x) for x in (guard.value, guard.mask))
                guard.op.operands[guard.operand] = guard.passes(mask).select(value, 0).value
        to_pack = set(chosen)
        for kernel in [op for op in function.block.ops if isinstance(op, KernelOp)]:
            self._kernel = kernel
            for load in kernel.loads():
                read = self.demand.reads.get(load)
                if isinstance(read, Seed) or (read and kernel not in to_pack):
                    self._redirect(load)
            inherit(kernel, kernel.location)
            if isinstance(kernel, MapOp) and kernel in to_pack:
                self._packed[kernel.result] = self._pack(kernel)

    def _pack(self, kernel: MapOp) -> SSAValue:
        layout, rows = self.demand.sparse[kernel.result], self.rows
        reads = self._packed_reads(kernel, layout)
        b, shape = builder_before(kernel), layout.packed_shape(rows.count)

        def element(span: _Span, *index: Expr) -> Scalar:
            row = span.first + layout.row_in(index)
            dense = layout.dense_index(index, rows.token_in(b, row, span.sequence))
            point = dict(zip(kernel.axes, dense, strict=True))
            return _PackedBody(b, point, rows, reads, row, span).result_of(kernel)

        is_single = rows.batch.sequences == 1
        if is_single or not isinstance(kernel.product, AttentionOp):
            whole = _Span(Expr() if is_single else None, Expr(), rows.count)
            return named_like(b.map(shape, partial(element, whole)), kernel).value

        sequence, first, count, run = self._sizes_of_a_run

        def update(n: Expr, *index: Expr) -> tuple[Sequence[Index], Scalar]:
            span = _Span(sequence + n, first + n * count, count)
            return layout.with_row(index, span.first + layout.row_in(index)), element(span, *index)

        def attend(_: Expr, so_far: Tensor) -> list[Tensor]:
            most = rows.batch.tokens, rows.batch.length, rows.batch.sequences
            for size, table, bound in zip((first, count, run), rows.runs, most, strict=True):
                b.define_size(size, b.map([], partial(b.load, table, [sequence])), bound)
            return [b.scatter("distinct", so_far, (run, *layout.packed_shape(count)), update)]

        empty = named_like(b.empty(shape, kernel.result.type.dtype), kernel, "empty")
        (result,) = b.repeat(rows.batch.sequences, [empty], attend, sequence)
        return named_like(result, kernel).value

    @cached_property
    def _sizes_of_a_run(self) -> Sequence[Expr]:
        """All layers use the same sizes, so that their attention is compiled once."""
        return list(map(self.rows.needed.builder.new_size, ("sequence", "first", "length", "run")))

    def _packed_reads(self, kernel: MapOp, layout: Layout) -> dict[LoadOp, _PackedRead]:
        """The loads of a packed kernel that read packed tensors."""
        reads: dict[LoadOp, _PackedRead] = {}
        places = (False, True) if (kernel, layout) in self.demand.attentions else (False,)
        for load in kernel.loads():
            if load.source in self._packed or product_fed_by(load) is not None:
                for at_key in places:
                    if (source := self.demand.layout_at(load, layout, at_key)) is not None:
                        reads[load] = _PackedRead(self.in_rows(load.source, source), source, at_key)
                        break
        return reads

    def _redirect(self, load: LoadOp) -> None:
        """Make a load at an index into the batch read what is there now."""
        is_packed, layout = load.source in self._packed, self.demand.sparse[load.source]
        if isinstance(self.demand.reads[load], Key) or (is_packed and product_fed_by(load)):
            load.operands[0] = self._in_batch(load.source)
        elif is_packed:
            b = builder_before(self._kernel)
            index = load.index(b.inside(load))
            element = self._look_up(b, load.source, layout, index)
            Rewriter.replace_op(load, [], [element.value])

    def _look_up(
        self, b: KernelBuilder, tensor: SSAValue, layout: Layout, index: Sequence[Expr]
    ) -> Scalar:
        if tensor not in self._packed:
            return b.load(Tensor(b, tensor), index)
        row = self.rows.row_of(b, layout.token(index))
        return b.load(Tensor(b, self._packed[tensor]), layout.packed_index(index, row))

    def _in_rows(self, tensor: SSAValue, layout: Layout) -> SSAValue:
        """The packed form of a tensor, which is a copy unless its own kernel was packed."""
        if tensor in self._packed:
            return self._packed[tensor]
        b = builder_before(self._kernel)

        def element(*index: Expr) -> Scalar:
            token = self.rows.token_in(b, layout.row_in(index))
            return b.load(Tensor(b, tensor), layout.dense_index(index, token))

        copy = b.map(layout.packed_shape(self.rows.count), element)
        return named_like(copy, self._kernel, "packed").value

    def _unpack(self, tensor: SSAValue) -> SSAValue:
        """A sparse tensor in its first shape, with zeros for the tokens that are not needed."""
        b, layout = builder_before(self._kernel), self.demand.sparse[tensor]

        def element(*index: Expr) -> Scalar:
            is_needed = b.load(self.rows.needed, layout.token(index))
            return is_needed.select(self._look_up(b, tensor, layout, index), 0)

        copy = b.map(layout.shape, element, Tensor(b, tensor).dtype)
        return named_like(copy, self._kernel, "unpacked").value


@dataclass(frozen=True)
class _Span:
    """Consecutive rows, and their sequence if they all belong to one."""

    sequence: Expr | None
    first: Expr
    count: Expr


@dataclass(frozen=True)
class _PackedRead:
    tensor: SSAValue
    layout: Layout
    at_key: bool
    """Whether it reads the row of an attention's key, rather than the kernel's own."""


class _PackedBody(Replay):
    """A kernel's body for the token in one row. Packed keys are the rows of its sequence."""

    def __init__(
        self,
        b: KernelBuilder,
        point: Mapping[SSAValue, Expr],
        rows: Rows,
        reads: Mapping[LoadOp, _PackedRead],
        row: Expr,
        span: _Span,
    ) -> None:
        super().__init__(b, point)
        self._rows, self._reads, self._span = rows, reads, span
        self._row = self._key_row = row

    def emit(self, op: Operation) -> None:
        if isinstance(op, AttentionOp) and op.rhs in self._reads:
            self._attend(op)
        else:
            super().emit(op)

    def op(self, op: Operation) -> Operation:
        if not isinstance(op, LoadOp) or op not in self._reads:
            return super().op(op)
        read = self._reads[op]
        row = self._key_row if read.at_key else self._row
        index = read.layout.packed_index(op.index(self.meaning), row)
        load = op.redirected(read.tensor, index, self.axes.by_variable)
        self.values[op.result] = load.result
        return load

    def _attend(self, op: AttentionOp) -> None:
        span = self._span

        def score_and_value(key: Expr) -> tuple[Scalar, Scalar]:
            self._key_row = span.first + key
            self.meaning[op.axes[0]] = self._rows.token_in(self.b, self._key_row, span.sequence)[1]
            return self[op.yielded[0]], self[op.yielded[1]]

        keys = maximum(span.count, 1)  # which only proves it, for there is a query
        copy = self.b.attention(keys, score_and_value, is_safe=bool(op.safe)).value
        assert isinstance(copy.owner, AttentionOp)
        self.values[op.result], copy.owner.location = copy, op.location
