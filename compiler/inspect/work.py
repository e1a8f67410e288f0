"""Counts a kernel's work from its formula: float operations, and bytes moved."""

from collections.abc import Iterator

from xdsl.dialects import arith
from xdsl.dialects.builtin import AnyFloat
from xdsl.ir import Operation, SSAValue

from ...dialects import kernel
from ...dialects.index import Expr, ceil_div, minimum, product
from ...dialects.kernel.transforms import LONGEST_FOURIER
from ...dialects.tensor import type_of
from ...lowering.kernel.axes import axes_behind, count_points, extent_of, usual_steps
from ...lowering.kernel.winograd.transforms import tile_of

_NO_ARITHMETIC = (
    *(arith.ConstantOp, arith.SelectOp, arith.BitcastOp, arith.ExtFOp, arith.TruncFOp),
    *(arith.SIToFPOp, arith.UIToFPOp, kernel.LoadOp, kernel.DequantiseOp),
)
# The maximum, a difference, its exp and the sum of those.
_FLOPS_OF_SOFTMAX = 4
# The usual count for each complex number in each level of a radix-2 transform.
_FLOPS_OF_BUTTERFLY = 5


def flops_within(op: Operation) -> Expr:
    """The float operations in an op. A multiply-add counts as 2, and any other, even exp, as 1."""
    return sum(map(flops_of, op.walk()), Expr())


def flops_of(op: Operation) -> Expr:
    """The float operations of an op itself, without those of its body."""
    match op:
        case kernel.DotOp():
            return runs(op.result) * product(op.extents) * 2
        case kernel.TensorOp():
            return _flops_between_elements(op) if op.result.type.dtype.is_float else Expr()
        case _ if not op.results or not isinstance(op.results[0].type, AnyFloat):
            return Expr()
        case kernel.ReduceOp():
            return runs(op.result) * usual_steps(op)
        case kernel.AttentionOp():
            weighted = runs(op.result) * product(op.extents) * 2
            return weighted + runs(op.yielded[0]) * _FLOPS_OF_SOFTMAX
        case kernel.ContractOp():
            return _products_of(op) * 2
    return Expr() if isinstance(op, _NO_ARITHMETIC) else runs(op.results[0])


def traffic(op: kernel.KernelOp) -> Expr:
    """The least bytes that a kernel moves with any cache: its results, and each input once."""
    return sum((n * type_of(tensor).dtype.bits // 8 for tensor, n in _touched(op)), Expr())


def runs(value: SSAValue) -> Expr:
    """How often a value is computed."""
    axes, steps = _varying_axes(value), Expr.of(1)
    for axis in list(axes):
        if isinstance(loop := axis.owner.parent_op(), kernel.ReduceOp) and loop.first is not None:
            axes.remove(axis)
            steps *= usual_steps(loop)
    return count_points(axes) * steps


def _varying_axes(value: SSAValue) -> set[SSAValue]:
    """The axes along which a value is computed anew. Each band computes all of its maps."""
    outer = kernel.kernel_of(value.owner) if isinstance(value.owner, Operation) else None
    return axes_behind(value).union(outer.axes if isinstance(outer, kernel.BandsOp) else ())


def _touched(op: kernel.KernelOp) -> Iterator[tuple[SSAValue, Expr]]:
    """Each tensor of a kernel, and how many of its elements are read or written."""
    loads = op.loads()
    for tensor in op.inputs():
        reads = sum((runs(load.result) for load in loads if load.source is tensor), Expr())
        yield tensor, minimum(reads, type_of(tensor).elements)
    if isinstance(op, kernel.ScatterOp):
        yield op.result, minimum(product(op.extents), op.result.type.elements)
    elif isinstance(op, kernel.TensorOp):
        yield op.result, op.result.type.elements


def _products_of(op: kernel.ContractOp) -> Expr:
    """Winograd's products are made once for each tile, and its transforms are not counted."""
    tiles = (ceil_div(extent_of(axis), tile_of(op.extents[0].evaluate({}))) for axis in op.tiled)
    points = count_points(_varying_axes(op.result) - set(op.tiled))
    return points * product(tiles) * product(op.extents)


def _flops_between_elements(op: kernel.TensorOp) -> Expr:
    """The operations with which a kernel combines the values that its body yields."""
    match op:
        case kernel.ScanOp() | kernel.ScatterOp() if op.mode.data not in ("set", "distinct"):
            return product(op.extents)
        case kernel.FourierOp(extents=(outer, _, inner)):
            powers = (1 << n for n in range(1, LONGEST_FOURIER.bit_length()))
            levels = sum(minimum(op.length // power, 1) for power in powers)
            return outer * inner * op.length * levels * _FLOPS_OF_BUTTERFLY
        case kernel.EliminateOp(extents=(*batch, rows, columns)):
            return product(batch) * _flops_of_elimination(op.mode.data, rows, columns)
    return Expr()


def _flops_of_elimination(mode: str, rows: Expr, columns: Expr) -> Expr:
    """The leading terms of the usual counts for LU, Cholesky and a triangular solve."""
    if mode == "pivoted":
        rows -= 1  # the last one holds the pivots
        n = minimum(rows, columns)
        return (rows * columns * 2 - (rows + columns) * n) * n + n * n * n * 2 // 3
    return rows * rows * rows // 3 if mode == "symmetric" else rows * rows * (columns - rows)
