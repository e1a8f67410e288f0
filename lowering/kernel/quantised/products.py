"""A product with a dequantised weight becomes a `kernel.dot` on its codes.

    contract (k) { (x[i, k] - a) * s, (w[j, k] - b[j]) * t[j] }
        ->  (dot (k) { x[i, k], w[j, k] } - a * sum (k) { w - b } - b[j] * sum (k) { x }) * s * t[j]

That is exact up to the scales. Where the left factor is not quantised, or the weight has several
groups along k, the left factor stays in float, and the weight is expanded in registers.
"""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern

from ....dialects.index import at_most
from ....dialects.kernel import ContractOp, LoadOp, MapOp
from ....dialects.source import inherit
from ....dialects.tensor import DType
from ....uint4 import UINT4
from ...compilation import Compilation, weight_name
from ...rewriting import Rewrite
from ...to_kernel.builder import KernelBuilder, Tensor
from ...to_kernel.scalar import Scalar
from ..axes import Axes, ProductAxes, is_depthwise
from ..layout.padding import ReadPadded
from ..precision.rewrites import SHORTEST_ROW
from .forms import Dequantised, Read, emit, has_seven_bits, is_byte, varies
from .left_factors import LeftFactors
from .matrices import QuantisedMatrix

# How many codes share a 32-bit word.
_BYTES, _NIBBLES = 4, 8


class MultiplyCodes(Rewrite):
    def __init__(self, compilation: Compilation, stage: str) -> None:
        super().__init__(compilation, stage)
        self._padding, self._made = ReadPadded(compilation, stage), dict[Hashable, SSAValue]()

    @op_type_rewrite_pattern
    def match_and_rewrite(self, kernel: MapOp, rewriter: PatternRewriter) -> None:
        if not isinstance(contract := kernel.product, ContractOp):
            return
        if not (form := self._weight(contract.rhs)):
            form = self._weight(contract.lhs)
            if (
                not form
                or contract.is_convolution
                or self.weights.of(contract.rhs.source) is not None
            ):
                return
            assert contract.block.last_op is not None
            contract.block.last_op.operands = contract.yielded[::-1]
        self._padding.match_and_rewrite(kernel, rewriter)
        name, b = weight_name(form.codes.tensor), KernelBuilder(rewriter, kernel)
        left, roles = LeftFactors(b, rewriter, kernel, contract, self._made), ProductAxes.of(kernel)

        def decline(why: str) -> None:
            self.decline(kernel, f"{name} is dequantised in each call: {why}")

        if (matrix := QuantisedMatrix.of(form, contract, roles, self.weights)) is None:
            return decline("its scales, or which of its codes are read, depend on the call")
        if is_depthwise(kernel) or not left.has_runs:
            return decline(f"its product sums over no runs of {SHORTEST_ROW} or more")
        if not matrix.is_finite:
            return decline("a scale is NaN, infinite or nearly so")
        product = _Product(self.compilation, name, left, matrix, roles)
        if (input := _quantised_input(contract)) and (factors := product.byte_factors(input)):
            result, how = product.of_integers(input, *factors), "is multiplied in integers"
        elif product.can_expand:
            result, how = product.of_floats(), "is expanded in registers"
        else:
            return decline(
                f"only float32 is expanded, and only in groups of a multiple of {_BYTES}"
            )
        for op in kernel.block.ops:
            inherit(op, contract.location)
        self.report(kernel, f"{name} {how}")
        rewriter.replace(contract, [], [result.value])

    def _weight(self, factor: LoadOp) -> Dequantised | None:
        form = None if factor.padded else Dequantised.of(factor.source)
        return form if form and self.weights.of(form.codes.tensor) is not None else None


def _quantised_input(contract: ContractOp) -> Dequantised | None:
    """The form of the left factor, if the same scale and zero point hold for all that is summed."""
    if (form := Dequantised.of(contract.lhs.source)) is None or form.low != 0:
        return None
    axes = Axes()
    index = contract.lhs.index(axes)
    least, greatest = map(int, form.dtype.limits)
    for n in contract.lhs.unproved(index):
        strides = map(index[n].stride, axes.values())
        if not all(x is not None and at_most(0, x) for x in strides):
            return None  # how far the padding reaches is not known
        if form.zero not in range(least, greatest + 1):
            return None  # no code is known that stands for it
        if any(varies(term, form.index[n]) for term in form.terms):
            return None
    terms = form.at(index).terms
    return None if any(varies(x, axes[k]) for x in terms for k in contract.axes) else form


@dataclass(frozen=True)
class _Product:
    compilation: Compilation
    name: str
    left: LeftFactors
    matrix: QuantisedMatrix
    roles: ProductAxes

    @property
    def dtype(self) -> DType:
        return DType.of_scalar(self.left.contract.result.type)

    @property
    def columns(self) -> list[SSAValue]:
        return [*self.roles.batch, *self.roles.columns]

    @property
    def can_expand(self) -> bool:
        return self.dtype is DType.f32 and self._has_whole(_BYTES)

    def _has_whole(self, word: int) -> bool:
        """Whether each group fills whole words. A single one is padded."""
        _, groups, length = self.matrix.codes.shape
        return groups == 1 or length % word == 0

    def _stored(self, part: str, array: np.ndarray) -> Tensor:
        return self.left.b.weight(self.compilation.weights.add(self.name + part, array))

    def of_floats(self) -> Scalar:
        matrix = self.matrix
        origin, stored, word = matrix.origin(0, 15), UINT4, _NIBBLES
        if origin is None or not self._has_whole(word):
            origin, stored, word = matrix.origin(-128, 127), np.dtype(np.int8), _BYTES
        assert origin is not None
        words = self.left.in_words(DType.f32, word)
        steps, lows = (
            x[..., 0].astype(np.float32)
            for x in (matrix.scale, (origin - matrix.zero) * matrix.scale + matrix.low)
        )
        parts = {
            "": words.padded(matrix.moved(origin)).view(stored),
            ".steps": steps,
            ".lows": lows,
        }
        return words.dot([self._stored(*part) for part in parts.items()], self.columns)

    def byte_factors(self, input: Dequantised) -> tuple[DType, np.ndarray] | None:
        """The fastest dtype for the input, and the origin of the weight's codes beside it.

        It is None if no integer product is exact, or if one in float is faster on this target.
        """
        if not self.matrix.is_integral:
            return None
        target, full = self.compilation.target, self.matrix.origin(-128, 127)
        origins = {DType.u8: full, DType.i8: self.matrix.origin(-127, 127)}
        if has_seven_bits(input.codes.tensor):
            origins = {DType.u7: full} | origins
        speeds = {x: target.speed_up(target.microkernels(x, DType.i8)[0]) for x in origins}
        best = max((x for x in origins if origins[x] is not None), key=speeds.__getitem__)
        origin = origins[best]
        assert origin is not None
        return None if speeds[best] < 1 and self.can_expand else (best, origin)

    def of_integers(self, input: Dequantised, dtype: DType, origin: np.ndarray) -> Scalar:
        left, matrix, roles = self.left, self.matrix, self.roles
        b, contract = left.b, left.contract
        own = input.at(contract.lhs.index(b.axes))
        shift = left.read_codes(input, dtype)
        total = self._dot(dtype, origin)
        column = b.axes.position(self.columns)

        if (rest := (origin - matrix.zero).astype(np.int32).ravel()).any():
            sums = left.row_sums(roles.extents[:2], roles.at)
            row = b.axes.position(roles.batch), b.axes.position(roles.rows)
            total += sums[row] * self._stored(".origins", rest)[column]
        if isinstance(own.zero, Read) or own.zero + shift != 0:
            exact = DType.i32 if is_byte(own.zero) else DType.f64
            sums = matrix.codes.sum(2) - matrix.zero[..., 0] * matrix.codes.shape[2]
            correction = self._stored(".sums", sums.astype(np.int32).ravel())[column]
            total = total.to(exact) - (emit(b, own.zero, exact) + shift) * correction
        total, scales = total.to(self.dtype), matrix.scale.astype(self.dtype.numpy).ravel()
        if (scales == 1).all():
            return own.scaled(b, total)
        return total * own.scaled(b, self._stored(".scales", scales)[column])

    def _dot(self, dtype: DType, origin: np.ndarray) -> Scalar:
        """The exact product with `codes - origin`, which is stored in four bits if it fits."""
        matrix, lowest = self.matrix, self.matrix.origin(0, 15)
        if lowest is None or dtype is DType.u7 or np.abs(lowest - origin).max() > 127 - 15:
            words = self.left.in_words(dtype, _BYTES)
            codes = words.padded(matrix.moved(origin)).view(np.int8)
            return words.dot([self._stored("", codes)], self.columns)
        words, lows = self.left.in_words(dtype, _NIBBLES), (lowest - origin)[..., 0].astype(np.int8)
        codes, steps = words.padded(matrix.moved(lowest)), np.ones(lows.shape, np.uint8)
        parts = {"": codes.view(UINT4), ".steps": steps, ".lows": lows}
        return words.dot([self._stored(*part) for part in parts.items()], self.columns)
