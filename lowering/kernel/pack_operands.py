"""pack-operands: each product's right factor is laid out in the order that its schedule reads.

    w[column, k]  ->  packed[batch, div(column, width), k, mod(column, width)]

For a `kernel.dot`, the neighbours along k that share a word lie together. The steps and the lows of
compressed weights get panels of their own.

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
from ...dialects.source import Source
from ...dialects.tensor import shape_of
from ...errors import CompileError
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
            if isinstance(contract, DotOp) and contract.dequantised:
                self._pack_groups(contract, matrices, roles, width, rewriter)
        else:
            assert isinstance(contract, ContractOp), "the right factor of kernel.dot is a weight"
            packed = _pack_at_run_time(KernelBuilder(rewriter, outermost), contract, roles, width)
            batch = axes.position(roles.batch)
        k, column = axes.position(contract.axes), axes.position(roles.columns)
        index = _place_in(packed, contract, batch, k, column)
        reader, place = contract.block.last_op, 1
        if isinstance(contract, DotOp) and contract.dequantised:
            reader, place = contract.dequantised, 0
        assert reader is not None
        load = LoadOp.of(packed, index, axes.by_variable)
        reader.operands[place] = rewriter.insert(load, InsertPoint.before(reader)).result
        contract.packed = UnitAttr()

    def _pack_weight(
        self, op: ProductOp, matrices: WeightMatrices, width: int, rewriter: PatternRewriter
    ) -> SSAValue:
        name, per_word = weight_name(op.rhs.source), op.per_word if isinstance(op, DotOp) else None
        self.compilation.widths[layout_key(op, matrices)] = width
        if (key := (name, width, per_word, *matrices.key)) not in self.packed_weights:
            word = (op.steps_per_word, op.per_word) if isinstance(op, DotOp) else None
            panels = _in_panels(matrices.read(), width, word)
            self.packed_weights[key] = self.weights.store(f"{name}.packed", panels)
        return rewriter.insert(self.weights.op(self.packed_weights[key])).result

    def _pack_groups(
        self,
        dot: DotOp,
        matrices: WeightMatrices,
        roles: ProductAxes,
        width: int,
        rewriter: PatternRewriter,
    ) -> None:
        assert dot.dequantised is not None
        axes, (_, depth, _) = Axes(), matrices.shape
        _, *loads = dot.dequantised.loads
        length, rest = divmod(depth, groups := loads[0].source_type.shape[-1].evaluate({}))
        group, word = axes.position(dot.axes) // length, dot.per_word * dot.steps_per_word
        row, _ = dot.rhs.index(axes)
        for place, load in enumerate(loads, 1):
            array = self.weights.of(load.source)
            is_regular = load.index(axes) == (row, group) and not rest and length % word == 0
            if array is None or array.shape != (len(matrices.weight), groups) or not is_regular:
                raise CompileError(
                    f"The kernel.dequantise at {Source.of(dot)} cannot be packed.\n"
                    "Give it a step and a low for each column and each group of whole words."
                )
            panels = _in_panels(array[matrices.rows_read()].swapaxes(1, 2), width)
            packed = rewriter.insert(self.weights.add(f"{weight_name(load.source)}.packed", panels))
            panel, lane = divmod(axes.position(roles.columns), width)
            at = matrices.batch(roles, axes), panel, group, lane
            moved = LoadOp.of(packed.result, at, axes.by_variable)
            rewriter.insert(moved, InsertPoint.before(dot.dequantised))
            dot.dequantised.operands[place] = moved.result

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
            moved = LoadOp.of(
                weight.result, _place_in(packed, op, Expr(), k, row), axes.by_variable
            )
            moved.location = lookup.location
            rewriter.replace(lookup, moved)


def _place_in(packed: SSAValue, op: ProductOp, batch: Expr, k: Expr, column: Expr) -> list[Expr]:
    panel, lane = divmod(column, shape_of(packed)[3])
    if not isinstance(op, DotOp):
        return [batch, panel, k, lane]
    step, number = divmod(k, op.per_word)
    word, part = divmod(step, op.steps_per_word)
    return [batch, panel, word, lane, number * op.steps_per_word + part]


def _in_panels(matrices: np.ndarray, width: int, word: tuple[int, int] | None = None) -> np.ndarray:
    """`word` says how many steps a word holds, and how many numbers a step has."""
    (batch, depth, columns), (steps, numbers) = matrices.shape, word or (1, 1)
    words = matrices.reshape(batch, depth // (steps * numbers), steps, numbers, columns)
    shape = batch, -(-columns // width), words.shape[1], width, numbers, steps
    # The heap would keep it resident after it has moved into the program, which doubles the peak.
    pages = mmap.mmap(-1, math.prod(shape) * matrices.itemsize, flags=mmap.MAP_PRIVATE)
    packed = np.ndarray(shape, matrices.dtype, pages)
    for panel, first in enumerate(range(0, columns, width)):
        packed[:, panel, :, : columns - first] = words[..., first : first + width].swapaxes(2, 4)
    return packed.reshape(*shape[:4], *[steps * numbers] * bool(word))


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
