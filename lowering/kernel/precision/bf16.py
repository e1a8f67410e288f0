"""round-to-bf16: large weights are stored as bfloat16.

    contract (k) { x[i, k], w[j, k] }  ->  contract (k) { x[i, k], w.bf16[j, k] }

Where a dot product of bfloat16 is faster than float32, the other factor is rounded too, for a
`kernel.dot`. Sums, and everything else, stay in float32.
"""

import numpy as np

from ....bfloat16 import to_bfloat16
from ....dialects.index import Expr
from ....dialects.kernel import ContractOp, KernelOp, LoadOp
from ....dialects.tensor import DType
from ...compilation import weight_name
from ...target.cpu import Target
from ...to_kernel.builder import KernelBuilder, Tensor
from ...to_kernel.scalar import Scalar
from ..axes import ProductAxes
from ..weight_matrices import WeightMatrices
from .rewrites import Narrowing, NarrowProduct, NarrowTable, as_float32
from .runs import Runs, padded_rows


def has_fast_dot(target: Target) -> bool:
    return target.speed_up(target.microkernels(DType.bf16)[0]) > 1


def _stored(rewrite: Narrowing, b: KernelBuilder, load: LoadOp, array: np.ndarray) -> Tensor:
    return rewrite.stored(b, f"{weight_name(load.source)}.bf16", to_bfloat16(as_float32(array)))


class RoundProduct(NarrowProduct):
    TAKES = (DType.f32,)

    def narrowed(
        self, b: KernelBuilder, kernel: KernelOp, contract: ContractOp, matrices: WeightMatrices
    ) -> Scalar | None:
        if why := self.faster_in_float(kernel, DType.bf16):
            return self.decline(kernel, why)
        has_dot, roles = has_fast_dot(self.compilation.target), ProductAxes.of(kernel)
        if has_dot and (runs := Runs.of(b, kernel, contract, longest_group=None)):
            rhs = _stored(self, b, contract.rhs, runs.padded(matrices.rows()))
            lhs = runs.narrowed(runs.element, DType.bf16)
            return runs.dot(lhs, [rhs], lambda axes: matrices.column(roles, axes))

        rhs, axes = _stored(self, b, contract.rhs, matrices.weight), b.inside(contract)

        def factors(*point: Expr) -> tuple[Scalar, Scalar]:
            axes.update(zip(contract.axes, point, strict=True))
            lhs, is_padded = contract.lhs, contract.lhs.padded is not None
            left = b.load(Tensor(b, lhs.source), lhs.index(axes), is_padded)
            return left, rhs[contract.rhs.index(axes)]

        return b.contract(contract.extents, factors)


class RoundTable(NarrowTable):
    TAKES = (DType.f32,)

    def narrowed(self, b: KernelBuilder, load: LoadOp) -> Scalar:
        rows = self.weights[weight_name(load.source)]
        if has_fast_dot(self.compilation.target):  # so that a tied weight is stored once
            rows = padded_rows(rows, longest_group=None)
        table = _stored(self, b, load, rows)
        return table[load.index(b.inside(load))]
