"""quantise-to-int8 and quantise-to-int4: large weights become integers, with a scale for each row.

    contract (k) { x[i, k], w[j, k] }  ->

    x.q8h = map (i, g, k) -> q8h { x[i, g * 128 + k] * w.spreads[g * 128 + k] }
    dot (g, k) { x.q8h[i, g, k], w.int8[j, g * 128 + k] } * w.scales[j]

The other factor is quantised in each call, in groups, so that an outlier spoils only its own. The
spreads balance the two factors, as quantised.py describes. Four bits are a smaller way to store
those bytes: the dot's right factor is then a `kernel.dequantise`.
"""

from collections.abc import Callable
from functools import reduce
from typing import ClassVar

import numpy as np

from ....dialects.graph import FuncOp, ops_in
from ....dialects.index import Expr, Shape, at_most
from ....dialects.kernel import ContractOp, DotOp, KernelOp, LoadOp
from ....dialects.tensor import DType
from ...compilation import weight_name
from ...to_kernel.builder import KernelBuilder, Tensor
from ...to_kernel.scalar import Scalar
from ..axes import ProductAxes
from ..weight_matrices import WeightMatrices
from . import encodings
from .quantised import Quantised
from .rewrites import SHORTEST_ROW, Narrowing, NarrowProduct, NarrowTable
from .rotation import MATRIX, rotated
from .runs import STEP, Runs, padded_rows
from .signs import is_never_negative

# Halving it costs 6% more work in a product, and takes a fifth off the error.
LONGEST_GROUP = 128
# After a ReLU, many of the numbers are zeros, which have no error.
LONGEST_UNSIGNED_GROUP = 192
# To rotate so few channels takes no time to speak of, and a third off ResNet-50's error.
LONGEST_ALWAYS_ROTATED = 64
SIGNED = DType.q8h
_FLOATS = DType.f32, DType.bf16, DType.f16
_NOT_FINITE = "a weight is NaN or infinite"


class _Stored:
    """The parts of a quantised weight, stored as constant tensors."""

    def __init__(
        self, rewrite: Narrowing, b: KernelBuilder, load: LoadOp, q: Quantised, input: DType
    ) -> None:
        def store(part: str, array: np.ndarray) -> Tensor:
            return rewrite.stored(b, f"{weight_name(load.source)}.{part}", array)

        parts, last = dict(q.parts), list(q.parts)[-1]
        # VNNI takes one factor as unsigned. A mere table is the same for all targets, to be shared.
        self.is_biased = (not load.is_lookup or _is_tied(load)) and (
            rewrite.compilation.target.microkernels(input.multiplied)[0].rhs is DType.u8
        )
        if self.is_biased:
            parts[last] = parts[last].view(np.uint8) ^ np.uint8(DotOp.BIAS)
        self.parts = [store(*part) for part in parts.items()]
        self.scales, self.spreads = store("scales", q.scales), store("spreads", q.spreads)
        self.means = None if q.means is None else store("means", q.means)

    def byte(self, row: Expr, k: Expr) -> Scalar:
        """One number from -127 to 127, as a float."""
        value = self.parts[0][row, k].to(DType.f32)
        if of_groups := self.parts[1:]:
            step, low = (x[row, k // encodings.GROUP].to(DType.f32) for x in of_groups)
            value = value * step + low
        return value - DotOp.BIAS if self.is_biased else value


class ProductToInt8(NarrowProduct):
    TAKES = _FLOATS
    GROUP: ClassVar[int] = STEP
    """The groups of the input are multiples of this."""
    encode: ClassVar[Callable[[np.ndarray, int], encodings.Parts]] = encodings.to_bytes

    def narrowed(
        self, b: KernelBuilder, kernel: KernelOp, contract: ContractOp, matrices: WeightMatrices
    ) -> Scalar | None:
        dtype = dtype_of_input(contract)
        longest = LONGEST_UNSIGNED_GROUP if dtype is DType.q7 else LONGEST_GROUP
        if (runs := Runs.of(b, kernel, contract, longest, self.GROUP)) is None:
            return self.decline(kernel, f"its input has no runs of {SHORTEST_ROW} or more to scale")
        roles, (batches, depth, _) = ProductAxes.of(kernel), matrices.shape
        if why := self.objection(kernel, contract, dtype):
            return self.decline(kernel, why)

        def arrange(rows: np.ndarray) -> np.ndarray:
            return rotated(runs.padded(rows)) if dtype is DType.q8h else runs.padded(rows)

        sizes = self.compilation.input_sizes.of(weight_name(contract.rhs.source), runs.length)
        sizes = np.ones(runs.length) if _is_tied(contract.rhs) else sizes
        may_centre = batches == 1 and depth == runs.length
        q = Quantised.of(matrices.rows(), sizes, may_centre, arrange, type(self).encode)
        if q is None:
            return self.decline(kernel, _NOT_FINITE)
        w = _Stored(self, b, contract.rhs, q, dtype)

        def input(run: Shape, k: Expr) -> Scalar:
            return runs.element(run, k).to(DType.f32) * w.spreads[k]

        lhs, shifts = runs.narrowed(input, dtype), w.means and _shifts(runs, w.means)
        total = runs.dot(lhs, w.parts, lambda axes: matrices.column(roles, axes))
        axes = b.inside(contract)
        total *= w.scales[matrices.column(roles, axes)]
        if shifts is None:
            return total
        return total + b.load(shifts, runs.run_at(axes), contract.lhs.padded is not None)

    def objection(self, kernel: KernelOp, contract: ContractOp, input: DType) -> str | None:
        return self.faster_in_float(kernel, input.multiplied)


class ProductToInt4(ProductToInt8):
    GROUP = encodings.GROUP
    encode = encodings.to_four_bits

    def objection(self, kernel: KernelOp, contract: ContractOp, input: DType) -> str | None:
        if _is_tied(contract.rhs) or _scores_a_vocabulary(kernel):
            return "it scores a vocabulary, where four bits would cost the most"
        return None


def dtype_of_input(contract: ContractOp) -> DType:
    if _is_tied(contract.rhs):  # it is stored once, as the table lays it out
        return SIGNED
    is_long = not at_most(contract.extents[-1], LONGEST_ALWAYS_ROTATED)
    return DType.q7 if is_long and is_never_negative(contract.lhs.result) else SIGNED


def _is_tied(weight: LoadOp) -> bool:
    """Whether a weight is both a table and a product's factor."""
    readers = [use.operation for use in weight.source.uses]
    return len({isinstance(op, LoadOp) and op.is_lookup for op in readers}) > 1


def _scores_a_vocabulary(kernel: KernelOp) -> bool:
    """Whether it is the last product, and has a column for each row of a table."""
    if not isinstance(function := kernel.parent_op(), FuncOp):
        return False
    kernels = [op for op in ops_in(function.block) if isinstance(op, KernelOp)]
    if kernel is not next(op for op in reversed(kernels) if op.product):
        return False
    lookups = (load for op in kernels for load in op.loads() if load.is_lookup)
    return ProductAxes.of(kernel).extents[2] in {load.source_type.shape[0] for load in lookups}


def _shifts(runs: Runs, means: Tensor) -> Tensor:
    """For each run, the term that the weights' means add to all its results."""

    def shift(*run: Expr) -> Scalar:
        return runs.b.sum([runs.length], lambda k: means[k] * runs.element(run, k), DType.f32)

    return runs.b.map(runs.shape, shift, DType.f32)


class TableToInt8(NarrowTable):
    TAKES = _FLOATS
    PRODUCT: ClassVar[type[ProductToInt8]] = ProductToInt8
    """A table is laid out as this lays out a weight, so that one that is tied is stored once."""

    def narrowed(self, b: KernelBuilder, load: LoadOp) -> Scalar | None:
        table, is_rotated = (
            self.weights[weight_name(load.source)],
            _is_tied(load) and SIGNED is DType.q8h,
        )

        def arrange(rows: np.ndarray) -> np.ndarray:
            rows = padded_rows(rows, LONGEST_GROUP, self.PRODUCT.GROUP)
            return rotated(rows) if is_rotated else rows

        q = Quantised.of(table, np.ones(table.shape[1]), True, arrange, self.PRODUCT.encode)
        if q is None:
            return self.decline(load, _NOT_FINITE)
        w, (row, k) = _Stored(self, b, load, q, SIGNED), load.index(b.inside(load))
        if is_rotated:  # the rotation is its own inverse
            matrix, (block, place) = self.stored(b, "rotation", MATRIX), divmod(k, STEP)
            terms = (w.byte(row, block * STEP + n) * matrix[n, place] for n in range(STEP))
            value = reduce(Scalar.__add__, terms)
        else:
            value = w.byte(row, k)
        value = value * w.scales[row] * w.spreads[k]
        return (value if w.means is None else value + w.means[k]).to(load.source_type.dtype)


class TableToInt4(TableToInt8):
    PRODUCT = ProductToInt4

    def narrowed(self, b: KernelBuilder, load: LoadOp) -> Scalar | None:
        return None if _is_tied(load) else super().narrowed(b, load)
