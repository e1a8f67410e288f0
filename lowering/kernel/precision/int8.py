"""quantise-to-int8: large weights are stored as bytes, with a scale for each output or table row.

    contract (k) { x[i, k], w[j, k] }  ->

    scales = map (i, g)    { the largest |x| in group g of row i, over 127 }
    bytes  = map (i, g, k) { round(x / scales[i, g]) }
    dot (g, k) { bytes[i, g, k], w.int8[j, g * 128 + k], scales[i, g] } * w.scales[j]

The other factor is quantised in each call, in groups, so that an outlier spoils only its own.
Before that, channels of unlike size are equalised, as quantised.py describes, and both factors are
turned, as rotation.py does.
"""

from functools import partial

import numpy as np
from xdsl.dialects import math as ops

from ....dialects.index import Expr, Shape
from ....dialects.kernel import ContractOp, KernelOp, LoadOp
from ....dialects.tensor import DType
from ...compilation import weight_name
from ...to_kernel.builder import Formula, KernelBuilder, Tensor
from ...to_kernel.scalar import Scalar
from ..axes import ProductAxes
from ..weight_matrices import WeightMatrices
from .quantised import BIAS, LARGEST, LEAST_SCALE, Quantised, biased
from .rewrites import SHORTEST_ROW, Narrowing, NarrowProduct, NarrowTable
from .rotation import rotated, rotated_rows
from .runs import Runs, padded_rows

# Halving it costs 6% more work in a product, and takes a fifth off the error.
LONGEST_GROUP = 128
_FLOATS = DType.f32, DType.bf16, DType.f16
_NOT_FINITE = "a weight is NaN or infinite"


class _Stored:
    """The parts of a quantised weight, stored as constant tensors."""

    def __init__(self, rewrite: Narrowing, b: KernelBuilder, load: LoadOp, q: Quantised) -> None:
        name = weight_name(load.source)

        def store(part: str, array: np.ndarray) -> Tensor:
            return rewrite.stored(b, f"{name}.{part}", array)

        # A table that no product reads has the same bytes for all targets, and so is stored once.
        readers = (use.operation for use in load.source.uses)
        is_factor = not all(isinstance(op, LoadOp) and op.is_lookup for op in readers)
        rhs = rewrite.compilation.target.microkernels(DType.i8)[0].rhs
        self.is_biased = is_factor and rhs is DType.u8
        self.values = store("int8", biased(q.values) if self.is_biased else q.values)
        self.scales = store("scales", q.scales)
        self.spreads = None if q.spreads is None else store("spreads", q.spreads)
        self.means = None if q.means is None else store("means", q.means)


class QuantiseProduct(NarrowProduct):
    TAKES = _FLOATS

    def narrowed(
        self, b: KernelBuilder, kernel: KernelOp, contract: ContractOp, matrices: WeightMatrices
    ) -> Scalar | None:
        if (runs := Runs.of(b, kernel, contract, LONGEST_GROUP)) is None:
            return self.decline(kernel, f"its input has no runs of {SHORTEST_ROW} or more to scale")
        roles, (batches, depth, _) = ProductAxes.of(kernel), matrices.shape
        readers = (use.operation for use in contract.rhs.source.uses)
        # A lookup cannot undo a rotation, and a weight that is tied to a table is stored once.
        is_rotated = not any(isinstance(op, LoadOp) and op.is_lookup for op in readers)

        def arrange(rows: np.ndarray) -> np.ndarray:
            return rotated_rows(runs.padded(rows)) if is_rotated else runs.padded(rows)

        may_standardise = batches == 1 and depth == runs.length
        if (q := Quantised.of(matrices.rows(), runs.length, may_standardise, arrange)) is None:
            return self.decline(kernel, _NOT_FINITE)
        w = _Stored(self, b, contract.rhs, q)

        def input(run: Shape, k: Expr) -> Scalar:
            x = runs.element(run, k).to(DType.f32)
            return x if w.spreads is None else x * w.spreads[k]

        shape, x = runs.grouped_shape, runs.grouped(input)
        if is_rotated:
            is_load = w.spreads is None and contract.lhs.source_type.dtype is DType.f32
            x = rotated(b, self.weights, shape, x if is_load else b.map(shape, x).broadcast)
        bytes, *groups = _quantise(b, shape, x, w.is_biased)
        shifts = None if w.means is None else _shifts(runs, w.means)
        total = runs.dot(bytes, w.values, lambda axes: matrices.column(roles, axes), *groups)
        axes = b.inside(contract)
        total *= w.scales[matrices.column(roles, axes)]
        if shifts is None:
            return total
        return total + b.load(shifts, runs.run_at(axes), contract.lhs.padded is not None)


def _quantise(b: KernelBuilder, shape: Shape, x: Formula, with_offsets: bool) -> list[Tensor]:
    """Quantises `x` by groups. Returns the bytes, each group's scale, and perhaps its offset.

    The offset takes the weights' bias out of a sum again.
    """

    def scale(*group: Expr) -> Scalar:
        # As integers, sizes compare in one instruction, and a NaN is the largest of them.
        bits = b.reduce("max", shape[-1:], lambda k: abs(x(*group, k)).reinterpreted(DType.i32))
        return (bits.reinterpreted(DType.f32) * (1 / LARGEST)).maximum(LEAST_SCALE)

    def byte(*i: Expr) -> Scalar:
        return (x(*i) * (1 / scales[i[:-1]])).apply(ops.RoundEvenOp)

    def offset(*group: Expr) -> Scalar:
        return b.sum(shape[-1:], lambda k: bytes[*group, k], DType.i32) * -BIAS

    scales = b.map(shape[:-1], scale, DType.f32)
    bytes = b.map(shape, byte, DType.i8)
    tensors = [bytes, scales, *([b.map(shape[:-1], offset, DType.i32)] if with_offsets else [])]
    for tensor, part in zip(tensors, ("int8", "scales", "offsets"), strict=False):
        tensor.value.name_hint = f"{tensor.value.name_hint or 'input'}.{part}"
    return tensors


def _shifts(runs: Runs, means: Tensor) -> Tensor:
    """For each run, the term that the weights' means add to all its results."""

    def shift(*run: Expr) -> Scalar:
        return runs.b.sum([runs.length], lambda k: means[k] * runs.element(run, k), DType.f32)

    return runs.b.map(runs.shape, shift, DType.f32)


class QuantiseTable(NarrowTable):
    TAKES = _FLOATS

    def narrowed(self, b: KernelBuilder, load: LoadOp) -> Scalar | None:
        # Padded as a product pads it, so that a tied weight is stored once.
        arrange = partial(padded_rows, longest_group=LONGEST_GROUP)
        table = self.weights[weight_name(load.source)]
        q = Quantised.of(table, table.shape[1], True, arrange)
        if q is None:
            return self.decline(load, _NOT_FINITE)
        w = _Stored(self, b, load, q)
        row, k = load.index(b.inside(load))
        value = w.values[row, k].to(DType.f32)
        value = (value - BIAS if w.is_biased else value) * w.scales[row]
        if w.spreads is not None:
            value *= w.spreads[k]
        if w.means is not None:
            value += w.means[k]
        return value.to(load.source_type.dtype)
