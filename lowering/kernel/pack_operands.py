"""pack-operands: each product's right factor is laid out in the order that its schedule reads.

    w[column, k]  ->  packed[batch, div(column, width), k, mod(column, width)]

For a `kernel.dot`, the neighbours along k that share a word lie together.

A weight is packed now, with NumPy. Anything else is packed by a kernel on every call. An embedding
that is tied to a packed weight is then looked up there, so that the weight is stored once.
"""

import math
import mmap

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint

from ...dialects.index import Expr, ceil_div, minimum, product
from ...dialects.kernel import ContractOp, DotOp, LoadOp, ProductOp, TensorOp, kernel_of
from ...dialects.tensor import shape_of
from ..compilation import Compilation, weight_name
from ..rewriting import Rewrite, RewritePass
from ..to_kernel.builder import KernelBuilder, Tensor
from ..to_kernel.scalar import Scalar
from ..to_loops.schedules.schedule import schedule_of
from .axes import Axes, ProductAxes, unflatten
from .select_schedules import SelectSchedules
from .weight_matrices import WeightMatrices, layout_key


class PackRightFactor(Rewrite):
    def __init__(self, compilation: Compilation, stage: str) -> None:
        super().__init__(compilation, stage)
        self.packed_weights: dict[tuple[object, ...], str] = {}

    @op_type_rewrite_pattern
    def match_and_rewrite(self, kernel: TensorOp, rewriter: PatternRewriter) -> None:
        contract = kernel.product
        if not isinstance(contract, ContractOp | DotOp) or contract.packed:
            return
        if (packing := schedule_of(kernel).packing(kernel, self.compilation.target)) is None:
            return
        roles, width, axes = packing.roles, packing.width, Axes()
        outermost = kernel_of(kernel) or kernel  # all bands share a right factor
        rewriter.insertion_point = InsertPoint.before(outermost)

        if matrices := WeightMatrices.of(contract, roles, self.weights):
            packed = self._pack_weight(contract, matrices, width, rewriter)
            batch = matrices.batch(roles, axes)
            if matrices.shape[0] == 1:
                self._redirect_lookups(contract, roles, packed, rewriter)
        else:
            assert isinstance(contract, ContractOp), "the right factor of kernel.dot is a weight"
            packed = _pack_at_run_time(KernelBuilder(rewriter, outermost), contract, roles, width)
            batch = axes.position(roles.batch)
        index = _place_in(packed, batch, axes.position(contract.axes), axes.position(roles.columns))
        terminator = contract.block.last_op
        assert terminator is not None
        load = LoadOp.of(packed, index, axes.by_variable)
        terminator.operands[1] = rewriter.insert(load, InsertPoint.before(terminator)).result
        contract.packed = UnitAttr()

    def _pack_weight(
        self, op: ProductOp, matrices: WeightMatrices, width: int, rewriter: PatternRewriter
    ) -> SSAValue:
        name, per_word = weight_name(op.rhs.source), op.per_word if isinstance(op, DotOp) else None
        self.compilation.widths[layout_key(op, matrices)] = width
        if (key := (name, width, per_word, *matrices.key)) not in self.packed_weights:
            panels = _in_panels(matrices.read(), width)
            if per_word is not None:
                words = panels.reshape(*panels.shape[:2], -1, per_word, width)
                panels = np.ascontiguousarray(words.swapaxes(3, 4))
            self.packed_weights[key] = self.weights.store(f"{name}.packed", panels)
        return rewriter.insert(self.weights.op(self.packed_weights[key])).result

    def _redirect_lookups(
        self, op: ProductOp, roles: ProductAxes, packed: SSAValue, rewriter: PatternRewriter
    ) -> None:
        """Lets lookups read the packed weight, if they are its only other readers.

        The product must take each row of the table as a column.
        """
        axes, factor = Axes(), op.rhs
        if factor.source_type.shape != (roles.extents[2], product(op.extents)):
            return
        if factor.index(axes) != (axes.position(roles.columns), axes.position(op.axes)):
            return
        others = [use.operation for use in factor.source.uses if use.operation is not factor]
        lookups = [op for op in others if isinstance(op, LoadOp) and op.is_lookup]
        if not lookups or lookups != others:
            return
        for lookup in lookups:
            row, k = lookup.index(axes)
            weight, reader = self.weights.op(weight_name(packed)), kernel_of(lookup)
            assert reader is not None
            rewriter.insert(weight, InsertPoint.before(reader))
            moved = LoadOp.of(weight.result, _place_in(packed, Expr(), k, row), axes.by_variable)
            moved.location = lookup.location
            rewriter.replace(lookup, moved)


def _place_in(packed: SSAValue, batch: Expr, k: Expr, column: Expr) -> list[Expr]:
    _, _, _, width, *per_word = shape_of(packed)
    panel, lane = divmod(column, width)
    if not per_word:
        return [batch, panel, k, lane]
    word, place = divmod(k, per_word[0])
    return [batch, panel, word, lane, place]


def _in_panels(matrices: np.ndarray, width: int) -> np.ndarray:
    batch, depth, columns = matrices.shape
    shape = batch, -(-columns // width), depth, width
    # The heap would keep it resident after it has moved into the program, which doubles the peak.
    pages = mmap.mmap(-1, math.prod(shape) * matrices.itemsize, flags=mmap.MAP_PRIVATE)
    packed = np.ndarray(shape, matrices.dtype, pages)
    for panel, first in enumerate(range(0, columns, width)):
        packed[:, panel, :, : columns - first] = matrices[:, :, first : first + width]
    return packed


def _pack_at_run_time(
    b: KernelBuilder, contract: ContractOp, roles: ProductAxes, width: int
) -> SSAValue:
    batches, _, columns = roles.extents

    def element(batch: Expr, panel: Expr, k: Expr, lane: Expr) -> Scalar:
        column = minimum(panel * width + lane, columns - 1)
        index = contract.rhs.index(roles.at(batch, column=column) | unflatten(k, contract.axes))
        return Tensor(b, contract.rhs.source)[index]

    depth = product(contract.extents)
    packed = b.map([batches, ceil_div(columns, width), depth, width], element).value
    packed.name_hint = "packed"
    return packed


class PackOperands(RewritePass):
    name = "pack-operands"
    REWRITES = (PackRightFactor,)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        SelectSchedules().apply(ctx, op)  # as in stepwell-opt, it may not have run
        super().apply(ctx, op)
