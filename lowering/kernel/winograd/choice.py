"""use-winograd: a 3x3 convolution at stride 1 takes up to four times fewer multiplications.

    contract (%a < 3, %b < 3, %c) { x[%y + %a, %x + %b, %c], w }  ->
    contract winograd[%y, %x] (%a < 6, %b < 6, %c) { x[div(%y, 4) * 4 + %a, ...], transformed w }

Along a single axis, the window may be longer. It is then summed in parts of 4 taps:

    contract (%a < 7, %c)  ->  contract winograd[%x] taps 7 (%a < 7, %part < 2, %c)

It rounds differently. filters.py and guard.py keep it to where nothing else changes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from xdsl.dialects.builtin import IndexType, IntegerAttr, UnitAttr, i64
from xdsl.ir import Block, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern

from ....dialects.index import Expr, at_most
from ....dialects.kernel import ContractOp, KernelOp, LoadOp, MapOp, YieldOp
from ....dialects.tensor import DType
from ...compilation import Compilation, Weights, read_weight, weight_name
from ...rewriting import Rewrite, RewritePass
from ...target.cpu import Target
from ...to_loops.schedules.products.blocking import LONGEST_K_BLOCK
from ..axes import Axes, ProductAxes, count_points, extent_of, proper_axes
from .filters import importance, refusal
from .tiling import Tiling
from .transforms import PAIRS, TAPS, filter_matrix, tile_of

# The model is rough, and a small gain is not worth the digits that it costs.
LEAST_GAIN = 1.15
# With fewer tiles in a block, each weight is loaded for too few multiplications.
FEWEST_TILES = 4
# The guard has code for each tap.
MOST_TAPS = 32


@dataclass(frozen=True)
class _Window:
    """A convolution that has the form for Winograd's method, and the ways to tile it."""

    contract: ContractOp
    roles: ProductAxes
    taps: list[SSAValue]
    tilings: list[Tiling]

    @staticmethod
    def of(kernel: KernelOp) -> "_Window | None":
        contract = kernel.convolution
        if contract is None or contract.tiled or contract.packed:
            return None
        roles = ProductAxes.of(kernel)
        taps = [axis for axis in proper_axes(contract) if axis is not contract.axes[-1]]
        tiled = dict(found for tap in taps if (found := _slides_along(tap, contract.lhs, roles)))
        inputs, outputs = contract.extents[-1].constant, count_points(roles.columns).constant
        if len(tiled) != len(taps) or len(taps) not in (1, 2) or not inputs or not outputs:
            return None
        window = [extent_of(tap).evaluate({}) for tap in taps]
        patches = [x for x in PAIRS if _suits(x, window, inputs)]
        if not patches or roles.batch or not _has_runs_of_channels(contract):
            return None
        tilings = [Tiling(roles.rows, tiled, window[0], x, inputs, outputs) for x in patches]
        return _Window(contract, roles, taps, tilings)

    def filter(self, weights: Weights) -> np.ndarray | None:
        """The weights by tap, input and output, if they are constant, finite and in float32."""
        contract, axes = self.contract, Axes()
        order = [*self.taps, contract.axes[-1], *self.roles.columns]
        offset, weight = axes.offset(contract.rhs), weights.of(contract.rhs.source)
        if weight is None or any(variable.is_size for variable in offset.variables):
            return None
        if contract.lhs.source_type.dtype is not DType.f32 or weight.dtype != np.float32:
            return None
        extents = [extent_of(axis).evaluate({}) for axis in order]
        filter = read_weight(weight, offset, [axes[axis] for axis in order], extents)
        shape = -1, self.tilings[0].inputs, self.tilings[0].outputs
        return filter.reshape(shape) if np.isfinite(filter).all() else None

    def best(self, target: Target, speed_up: float = 1) -> Tiling | None:
        """The fastest tiling, if it beats a direct product that has `speed_up` over float32."""
        fitting = [x for x in self.tilings if x.most_tiles(target) >= FEWEST_TILES]
        paying = [x for x in fitting if x.is_worth_its_memory(target, speed_up)]
        best = min(paying, key=lambda option: option.cycles(target), default=None)
        pays = best and best.direct_cycles(target) >= speed_up * LEAST_GAIN * best.cycles(target)
        return best if pays else None


def beats_direct(kernel: KernelOp, compilation: Compilation, speed_up: float) -> bool:
    """Whether use-winograd would make a kernel faster than a narrow type with this speed-up."""
    if (window := _Window.of(kernel)) is None or not window.best(compilation.target, speed_up):
        return False
    return (filter := window.filter(compilation.weights)) is not None and not refusal(filter)


class TransformWindow(Rewrite):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, kernel: MapOp, rewriter: PatternRewriter) -> None:
        if (window := _Window.of(kernel)) is None:
            return
        if (filter := window.filter(self.weights)) is None:
            return self.decline(kernel, "its weights are not constant, finite and in float32")
        if (best := window.best(self.compilation.target)) is None:
            return self.decline(kernel, "transforms and larger weights would cost what it saves")
        if reason := refusal(filter):
            return self.decline(kernel, reason)

        self.report(
            kernel, f"computed in tiles of {' x '.join([str(best.tile)] * len(best.tiled))}"
        )
        arrays = {"winograd": _transformed(filter, best), "importance": importance(filter)}
        contract, name = window.contract, weight_name(window.contract.rhs.source)
        weights = [
            rewriter.insert(self.weights.add(f"{name}.{part}", array)).result
            for part, array in arrays.items()
        ]
        rewriter.replace(
            contract, _over_patches(contract, window.taps, best, weights, window.roles)
        )


def _slides_along(tap: SSAValue, load: LoadOp, roles: ProductAxes) -> tuple[SSAValue, int] | None:
    """The axis `y` that `tap` slides along and its dilation `d`, or None.

    The two must occur only as `y + tap * d + constant`, and reach the input's end. A last tile
    reads on from there, and must find zeros and not what the model leaves unread.
    """
    axes, taps = Axes(), extent_of(tap).constant
    index = load.index(axes)
    for axis in roles.rows if taps else ():
        found = [n for n, at in enumerate(index) if at.depends_on(axes[axis] + axes[tap])]
        if len(found) != 1 or (stride := index[found[0]].stride(axes[tap])) is None:
            continue
        start = (index[found[0]] - axes[axis] - axes[tap] * stride).constant
        if start is not None and (dilation := stride.constant or 0) > 0:
            end = start + extent_of(axis) + (extent_of(tap) - 1) * dilation
            return (axis, dilation) if at_most(load.source_type.shape[found[0]], end) else None
    return None


def _suits(patch: int, window: Sequence[int], inputs: int) -> bool:
    """Whether patches of this length can serve a window with these taps along each axis."""
    taps = TAPS[patch]
    if taps != tile_of(patch):
        return set(window) == {taps}
    is_short = -(-window[0] // taps) * inputs <= LONGEST_K_BLOCK  # all parts go into one sum
    return len(window) == 1 and taps <= window[0] <= MOST_TAPS and is_short


def _transformed(filter: np.ndarray, tiling: Tiling) -> np.ndarray:
    """The transform of a filter of [taps, inputs, outputs], with zeros to fill its last part."""
    matrix = reduce(np.kron, [filter_matrix(tiling.patch)] * len(tiling.tiled))
    taps = matrix.shape[1]
    filled = np.pad(filter, [(0, tiling.parts * taps - len(filter)), (0, 0), (0, 0)])
    points = (matrix @ filled.reshape(tiling.parts, taps, -1)).astype(np.float32)
    return points.swapaxes(0, 1).reshape(*_extents(tiling), tiling.outputs)


def _extents(tiling: Tiling) -> list[int]:
    parts = [tiling.parts] if tiling.parts > 1 else []
    return [*[tiling.patch] * len(tiling.tiled), *parts, tiling.inputs]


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
    extents = tuple(map(Expr.of, _extents(tiling)))
    axes, block = Axes(), Block(arg_types=[IndexType()] * len(extents))
    for n, argument in enumerate(block.args):
        argument.name_hint = f"k{n}"
    k = axes.declare_block(block, extents)
    point = {axis: tiling.corner_before(axis, axes[axis]) for axis in roles.rows}
    point |= dict(zip(taps, k, strict=False)) | {contract.axes[-1]: k[-1]}
    if tiling.parts > 1:
        point[taps[0]] += k[1] * tiling.tile
    column = axes.position(roles.columns)
    patch = LoadOp.of(contract.lhs.source, contract.lhs.index(point), axes.by_variable, UnitAttr())
    filter = LoadOp.of(weights[0], [*k, column], axes.by_variable)
    loads = patch, filter, LoadOp.of(weights[1], k[-1:], axes.by_variable)
    block.add_ops([*loads, YieldOp(*(load.result for load in loads))])
    result = ContractOp.over(extents, block, contract.result_types)
    result.operands, result.location = tiling.tiled, contract.location
    if TAPS[tiling.patch] == tiling.tile:
        result.taps = IntegerAttr(tiling.taps, i64)
    return result


class UseWinograd(RewritePass):
    name = "use-winograd"
    REWRITES = (TransformWindow,)
