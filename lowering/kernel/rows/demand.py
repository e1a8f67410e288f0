"""Finds the tensors of which only some tokens can reach an output.

The analysis walks the graph from its end. A tensor is sparse if each load of it is one of these:

    a row      it serves the same token of a sparse tensor, as in a product or a norm
    a key      an attention reads it at the key, and a mask can hide that
    a seed     a guard discards it where a mask is 0, or only a few positions are picked

At run time, the needed tokens are the seeds and all the keys that those see, again and again.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property

from xdsl.ir import SSAValue

from ....dialects.graph import FuncOp
from ....dialects.kernel import AttentionOp, KernelOp, LoadOp, MapOp, PositionOp
from ..axes import Axes, ProductAxes, axes_behind, extent_of
from ..fusion.inlining import all_loads_of
from ..slicing import ancestors, kernel_around, loop_axes_behind, may_move, outline, tensors_behind
from .layouts import Batch, Layout, Token
from .masks import Early, Guard, Score


@dataclass(frozen=True)
class Row:
    load: LoadOp


@dataclass(frozen=True)
class Key:
    load: LoadOp
    kernel: MapOp
    layout: Layout
    """That of the attention's result. It has no positions unless only some queries are needed."""


@dataclass(frozen=True)
class Seed:
    load: LoadOp
    layout: Layout
    guard: Guard | None

    @property
    def axes(self) -> list[SSAValue]:
        """The axes and the looked-up positions that the load's token depends on."""
        names = Axes()
        token = self.layout.token(self.load.index(names))
        return [x for x in self.load.axes if any(part.depends_on(names[x]) for part in token)]

    @property
    def conditions(self) -> list[SSAValue]:
        """The values that decide which tokens are read."""
        lookups = [x for x in self.axes if isinstance(x.owner, PositionOp)]
        return lookups + ([self.guard.mask] if self.guard else [])


class Demand:
    def __init__(self, function: FuncOp, batch: Batch, early: Early) -> None:
        self.batch, self._early = batch, early
        self.sparse: dict[SSAValue, Layout] = {}
        self.reads: dict[LoadOp, Row | Key | Seed] = {}
        self.score_of = cache(lambda attention: Score(attention, early))
        self._guards_in = cache(lambda kernel: list(Guard.all_in(kernel, early)))

        op = function.block.last_op
        while op is not None:  # it also meets the kernels that it outlines
            if isinstance(op, KernelOp):
                self._outline_guarded_product(op)
            if isinstance(op, MapOp) and op.result not in early.tensors:
                self._visit(op, rows_only=False)
            op = op.prev_op
        masks = ancestors(self.masks)
        for op in reversed(function.block.ops):
            if isinstance(op, MapOp) and op.result in early.tensors and op not in masks:
                self._visit(op, rows_only=True)

    @property
    def seeds(self) -> list[Seed]:
        return [x for x in self.reads.values() if isinstance(x, Seed)]

    @cached_property
    def attentions(self) -> list[tuple[MapOp, Layout]]:
        """The attention kernels whose keys are sparse, each with the layout of its result."""
        keys = (x for x in self.reads.values() if isinstance(x, Key))
        return list(dict.fromkeys((x.kernel, x.layout) for x in keys))

    @property
    def masks(self) -> list[SSAValue]:
        """The tensors that the needed tokens are computed from."""
        values = [x for seed in self.seeds for x in seed.conditions]
        values += [x for kernel, _ in self.attentions for x in self.score_of(kernel.product).terms]
        return list(dict.fromkeys(x for value in values for x in tensors_behind(value)))

    @property
    def depends_on_inputs(self) -> bool:
        return not self._early.from_inputs.isdisjoint(self.masks)

    def layout_at(self, load: LoadOp, layout: Layout, at_key: bool) -> Layout | None:
        """The layout in which `load` reads the token of its kernel's element, or of the key."""
        known = self.sparse.get(load.source)
        candidates = [known] if known else self.batch.layouts(load.source_type.shape)
        return next((x for x in candidates if self._reads(load, x, layout, at_key)), None)

    def _visit(self, kernel: MapOp, rows_only: bool) -> None:
        loads = all_loads_of(kernel)
        if len(loads) != kernel.result.uses.get_length() or any(x.padded for x in loads):
            return
        if kernel.convolution or not may_move(kernel):
            return
        for layout in self.batch.layouts(kernel.extents):
            reads: dict[LoadOp, Row | Key | Seed] = {}
            for load in loads:
                read = self._as_row(load, layout)
                if read is None and not rows_only:
                    read = self._as_key(load, layout) or self._as_seed(load, layout)
                if read is None:
                    break
                reads[load] = read
            else:
                self.sparse[kernel.result] = layout
                self.reads |= reads
                return

    def _as_row(self, load: LoadOp, source: Layout) -> Row | None:
        reader = kernel_around(load.result)
        layout = self.sparse.get(reader.result) if isinstance(reader, MapOp) else None
        return Row(load) if layout and self._reads(load, source, layout, at_key=False) else None

    def _as_key(self, load: LoadOp, source: Layout) -> Key | None:
        kernel = kernel_around(load.result)
        attention = kernel.product
        if not (isinstance(kernel, MapOp) and isinstance(attention, AttentionOp)):
            return None
        if attention.extents[0] != self.batch.length or attention.axes[0] not in load.axes:
            return None
        score = self.score_of(attention)
        has_mask = any(attention.axes[0] in axes_behind(x) for x in score.terms)
        if not (score.is_bounded and has_mask and self._is_at_the_top(kernel)):
            return None
        layouts = self._layouts_of_attention(kernel)
        return next(
            (Key(load, kernel, x) for x in layouts if self._reads(load, source, x, True)), None
        )

    def _layouts_of_attention(self, kernel: MapOp) -> Iterator[Layout]:
        if (known := self.sparse.get(kernel.result)) is not None:
            yield known
        elif self.batch.length not in map(extent_of, ProductAxes.of(kernel).rows):
            # If all tokens are queries, then packing only the keys would cost more than it saves.
            for dimension in self.batch.sequence_dimensions(kernel.extents):
                yield Layout(self.batch, kernel.extents, dimension, None)

    def _as_seed(self, load: LoadOp, source: Layout) -> Seed | None:
        pick, kernel = Seed(load, source, None), kernel_around(load.result)
        if not self._is_at_the_top(kernel) or not all(x in self._early for x in pick.conditions):
            return None
        names = Axes()
        position = source.token(load.index(names))[1]
        along = [x for x in pick.axes if position.depends_on(names[x])]
        if all(isinstance(x.owner, PositionOp) for x in along):
            return None if self.batch.length in map(extent_of, loop_axes_behind(*along)) else pick
        for guard in self._guards_in(kernel):
            varying = axes_behind(guard.mask)
            if set(along) <= varying <= set(pick.axes) and guard.covers(load.result):
                return Seed(load, source, guard)
        return None

    def _outline_guarded_product(self, kernel: KernelOp) -> None:
        """Split `mask * linear(x)`, so that the product is a tensor which may be sparse."""
        product = kernel.product
        if product is None or kernel.convolution or not self._is_at_the_top(kernel):
            return
        if not isinstance(kernel, MapOp) or isinstance(product, AttentionOp):
            return
        rows = set(ProductAxes.of(kernel).rows)
        for guard in Guard.all_in(kernel, self._early):
            varying = axes_behind(guard.mask)
            extents = {extent_of(axis) for axis in varying}
            is_by_token = varying <= rows and extents == set(self.batch.shape) - {1}
            is_given = not self._early.from_inputs.isdisjoint(tensors_behind(guard.mask))
            if is_by_token and is_given and guard.covers(product.result):
                outline(guard.value)
                return

    def _reads(self, load: LoadOp, source: Layout, layout: Layout, at_key: bool) -> bool:
        kernel, axes = kernel_around(load.result), Axes()
        axes.update(zip(kernel.axes, layout.any_index, strict=True))
        token: Token = self.batch.any_token
        if at_key:
            assert kernel.product is not None
            token = token[0], axes[kernel.product.axes[0]]
        return not load.padded and source.token(load.index(axes)) == token

    @staticmethod
    def _is_at_the_top(kernel: KernelOp) -> bool:
        """Whether the masks in `kernel` can be evaluated ahead of it."""
        return isinstance(kernel.parent_op(), FuncOp) and may_move(kernel)
