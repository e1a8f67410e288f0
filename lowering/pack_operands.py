"""pack-operands: each product's right factor is laid out in the order that its loop reads it.

    w[column, k]  ->  packed[batch, div(column, width), k, mod(column, width)]

A weight is packed now, with NumPy. Anything else is packed by a kernel on every call. An embedding
that is tied to a packed weight is then looked up there, so that the weight is stored once.
"""

import math

import numpy as np
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint

from ..dialects.graph import RepeatOp
from ..dialects.index import Expr, ceil_div, flatten, minimum, product, size
from ..dialects.kernel import ContractOp, LoadOp, MapOp, PositionOp, kernel_of
from ..dialects.tensor import shape_of
from .axes import Axes, ProductAxes, extent_of, is_depthwise, unflatten
from .compilation import Compilation, read_weight, weight_name
from .kernel_builder import KernelBuilder, Tensor
from .rewriting import Rewrite, RewritePass
from .scalar import Scalar
from .schedules.tiles import choose_panel_width
from .winograd.tiling import Tiling


class PackRightFactor(Rewrite):
    def __init__(self, compilation: Compilation, stage: str) -> None:
        super().__init__(compilation, stage)
        self.packed_weights: dict[tuple[object, ...], str] = {}

    @op_type_rewrite_pattern
    def match_and_rewrite(self, kernel: MapOp, rewriter: PatternRewriter) -> None:
        contract = kernel.product
        if not isinstance(contract, ContractOp) or contract.packed:
            return
        roles, axes = ProductAxes.of(kernel), Axes()
        _, rows, columns = roles.extents
        dtype = contract.rhs.source_type.dtype
        if is_depthwise(kernel):  # its vectors run over the channels
            roles = ProductAxes([], roles.rows, roles.batch)
            width = self.compilation.target.lanes(dtype)
        else:
            if contract.tiled:
                rows = Tiling.of(kernel).block_for(self.compilation.target)
            width = choose_panel_width(self.compilation.target, dtype, rows, columns)
        rounds = _rounds_read_by(contract.rhs)
        packed = self._pack_weight(contract, roles, rounds, width, rewriter)
        if packed is None:
            packed = _pack_at_run_time(KernelBuilder(rewriter, kernel), contract, roles, width)
            rounds = {}

        panel, lane = divmod(axes.position(roles.columns), width)
        batch = flatten([*rounds, axes.position(roles.batch)], [*rounds.values(), roles.extents[0]])
        index = [batch, panel, axes.position(contract.axes), lane]
        terminator = contract.block.last_op
        assert terminator is not None
        load = LoadOp.of(packed, index, axes.by_variable)
        terminator.operands[1] = rewriter.insert(load, InsertPoint.before(terminator)).result
        contract.packed = UnitAttr()

    def _pack_weight(
        self,
        contract: ContractOp,
        roles: ProductAxes,
        rounds: dict[Expr, Expr],
        width: int,
        rewriter: PatternRewriter,
    ) -> SSAValue | None:
        source, axes = contract.rhs.source, Axes()
        order = [*roles.batch, *contract.axes, *roles.columns]
        variables = [*rounds, *(axes[axis] for axis in order)]
        offset, leading = axes.offset(contract.rhs), len(rounds) + len(roles.batch)
        extents = [extent.constant or 0 for extent in (*rounds.values(), *map(extent_of, order))]
        weight = self.weights.of(source)
        sizes = {Expr.of(variable) for variable in offset.variables if variable.is_size}
        if weight is None or not all(extents) or sizes - rounds.keys():
            return None

        key = weight_name(source), offset, width, leading, len(roles.columns), *extents
        if key not in self.packed_weights:
            elements = read_weight(weight, offset, variables, extents)
            batches, depth = math.prod(extents[:leading]), product(contract.extents).evaluate({})
            matrices = elements.reshape(batches, depth, -1)
            name = f"{weight_name(source)}.packed"
            self.packed_weights[key] = self.weights.store(name, _in_panels(matrices, width))
        packed = rewriter.insert(self.weights.op(self.packed_weights[key])).result
        if leading == 0 and len(roles.columns) == len(contract.axes) == 1:
            self._redirect_lookups(contract, roles.columns[0], packed, rewriter)
        return packed

    def _redirect_lookups(
        self, contract: ContractOp, column: SSAValue, packed: SSAValue, rewriter: PatternRewriter
    ) -> None:
        """Only if the product takes each row as a column, and all other readers are lookups."""
        axes, factor, (_, _, depth, width) = Axes(), contract.rhs, shape_of(packed)
        if factor.source_type.shape != (extent_of(column), depth):
            return
        if factor.index(axes) != (axes[column], axes[contract.axes[0]]):
            return
        others = [use.operation for use in factor.source.uses if use.operation is not factor]
        lookups = [op for op in others if isinstance(op, LoadOp) and _is_lookup(op)]
        if not lookups or lookups != others:
            return
        for lookup in lookups:
            row, k = lookup.index(axes)
            panel, lane = divmod(row, width)
            weight, reader = self.weights.op(weight_name(packed)), kernel_of(lookup)
            assert reader is not None
            rewriter.insert(weight, InsertPoint.before(reader))
            moved = LoadOp.of(weight.result, [Expr(), panel, k, lane], axes.by_variable)
            moved.location = lookup.location
            rewriter.replace(lookup, moved)


def _is_lookup(load: LoadOp) -> bool:
    return any(isinstance(axis.owner, PositionOp) for axis in load.axes)


def _rounds_read_by(load: LoadOp) -> dict[Expr, Expr]:
    """The counter and the bound of the loop around, if each round reads a matrix of its own."""
    kernel = kernel_of(load)
    loop = kernel and kernel.parent_op()
    if not isinstance(loop, RepeatOp) or loop.bound is None:
        return {}
    counter = size(loop.found.data)
    return {counter: loop.bound.data[0]} if Axes().offset(load).depends_on(counter) else {}


def _in_panels(matrices: np.ndarray, width: int) -> np.ndarray:
    batch, depth, columns = matrices.shape
    packed = np.zeros((batch, -(-columns // width), depth, width), matrices.dtype)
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
