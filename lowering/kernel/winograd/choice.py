"""use-winograd: a 3x3 convolution at stride 1 takes up to four times fewer multiplications.

    contract (%a < 3, %b < 3, %c) { x[%y + %a, %x + %b, %c], w }  ->
    contract winograd[%y, %x] (%a < 6, %b < 6, %c) { x[div(%y, 4) * 4 + %a, ...], transformed w }

It rounds differently. filters.py and guard.py keep it to where nothing else changes.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from xdsl.dialects.builtin import IndexType, UnitAttr
from xdsl.ir import Block, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern

from ....dialects.index import Expr, at_most
from ....dialects.kernel import ContractOp, LoadOp, MapOp, YieldOp
from ....dialects.tensor import DType
from ...compilation import read_weight, weight_name
from ...rewriting import Rewrite, RewritePass
from ..axes import Axes, ProductAxes, count_points, extent_of, proper_axes
from .filters import importance, refusal
from .tiling import Tiling
from .transforms import PAIRS, TAPS, filter_matrix

# The model is rough, and a small gain is not worth the digits that it costs.
LEAST_GAIN = 1.15
# With fewer tiles in a block, each weight is loaded for too few multiplications.
FEWEST_TILES = 4


class TransformWindow(Rewrite):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, kernel: MapOp, rewriter: PatternRewriter) -> None:
        contract = kernel.convolution
        if contract is None or contract.tiled or contract.packed:
            return
        roles = ProductAxes.of(kernel)
        taps = [axis for axis in proper_axes(contract) if axis is not contract.axes[-1]]
        tiled = [axis for tap in taps if (axis := _slides_along(tap, contract.lhs, roles))]
        inputs, outputs = contract.extents[-1].constant, count_points(roles.columns).constant
        if len(tiled) != len(taps) or len(taps) not in (1, 2) or not inputs or not outputs:
            return
        if roles.batch or not _has_runs_of_channels(contract):
            return
        filter = self._filter(contract, [*taps, contract.axes[-1], *roles.columns])
        if filter is None or contract.lhs.source_type.dtype is not DType.f32:
            return self.decline(kernel, "its weights are not constant, finite and in float32")

        target = self.compilation.target
        options = [Tiling(roles.rows, tiled, patch, inputs, outputs) for patch in PAIRS]
        fitting = [option for option in options if option.most_tiles(target) >= FEWEST_TILES]
        paying = [option for option in fitting if option.is_worth_its_memory(target)]
        best = min(paying, key=lambda option: option.cycles(target), default=None)
        if best is None or best.direct_cycles(target) < LEAST_GAIN * best.cycles(target):
            return self.decline(kernel, "transforms and larger weights would cost what it saves")

        filter = filter.reshape(-1, inputs, outputs)
        if reason := refusal(filter):
            return self.decline(kernel, reason)

        self.report(kernel, f"computed in tiles of {' x '.join([str(best.tile)] * len(tiled))}")
        matrix = reduce(np.kron, [filter_matrix(best.patch)] * len(tiled))
        transformed = (matrix @ filter.reshape(matrix.shape[1], -1)).astype(np.float32)
        shape = *[best.patch] * len(tiled), inputs, outputs
        arrays = {"winograd": transformed.reshape(shape), "importance": importance(filter)}
        name = weight_name(contract.rhs.source)
        weights = [
            rewriter.insert(self.weights.add(f"{name}.{part}", array)).result
            for part, array in arrays.items()
        ]
        rewriter.replace(contract, _over_patches(contract, taps, best, weights, roles))

    def _filter(self, contract: ContractOp, order: list[SSAValue]) -> np.ndarray | None:
        axes, weight = Axes(), self.weights.of(contract.rhs.source)
        offset = axes.offset(contract.rhs)
        if weight is None or any(variable.is_size for variable in offset.variables):
            return None
        extents = [extent_of(axis).evaluate({}) for axis in order]
        filter = read_weight(weight, offset, [axes[axis] for axis in order], extents)
        return filter if filter.dtype == np.float32 and np.isfinite(filter).all() else None


def _slides_along(tap: SSAValue, load: LoadOp, roles: ProductAxes) -> SSAValue | None:
    """The axis `y` that `tap` slides along, or None.

    The two must occur only as `y + tap + constant`, and reach the input's end. A last tile reads on
    from there, and must find zeros and not what the model leaves unread.
    """
    axes = Axes()
    index = load.index(axes)
    for axis in roles.rows if extent_of(tap) == TAPS else ():
        step = axes[axis] + axes[tap]
        found = [n for n, position in enumerate(index) if position.depends_on(step)]
        if len(found) == 1 and (start := (index[found[0]] - step).constant) is not None:
            end = start + extent_of(axis) + TAPS - 1
            return axis if at_most(load.source_type.shape[found[0]], end) else None
    return None


def _has_runs_of_channels(contract: ContractOp) -> bool:
    axes = Axes()
    return axes.offset(contract.lhs).stride(axes[contract.axes[-1]]) == 1


def _over_patches(
    contract: ContractOp,
    taps: list[SSAValue],
    tiling: Tiling,
    weights: Sequence[SSAValue],
    roles: ProductAxes,
) -> ContractOp:
    extents = *[Expr.of(tiling.patch)] * len(taps), contract.extents[-1]
    axes, block = Axes(), Block(arg_types=[IndexType()] * len(extents))
    for n, argument in enumerate(block.args):
        argument.name_hint = f"k{n}"
    k = axes.declare_block(block, extents)
    point = {axis: axes[axis] // tiling.step(axis) * tiling.step(axis) for axis in roles.rows}
    point |= zip([*taps, contract.axes[-1]], k, strict=True)
    column = axes.position(roles.columns)
    patch = LoadOp.of(contract.lhs.source, contract.lhs.index(point), axes.by_variable, UnitAttr())
    filter = LoadOp.of(weights[0], [*k, column], axes.by_variable)
    loads = patch, filter, LoadOp.of(weights[1], k[-1:], axes.by_variable)
    block.add_ops([*loads, YieldOp(*(load.result for load in loads))])
    result = ContractOp.over(extents, block, contract.result_types)
    result.operands, result.location = tiling.tiled, contract.location
    return result


class UseWinograd(RewritePass):
    name = "use-winograd"
    REWRITES = (TransformWindow,)
