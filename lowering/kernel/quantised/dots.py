"""Builds the `kernel.dot` on a quantised weight's codes, and what corrects its sums.

    contract (k) { (x[i, k] - a) * s, (w[j, k] - b[j]) * t[j] }
        ->  (dot (k) { x[i, k], w[j, k] } - a * sum (k) { w - b } - b[j] * sum (k) { x }) * s * t[j]

That is exact up to the scales. Where the left factor is not quantised, or the weight has several
groups along k, the left factor stays in float, and the weight is expanded in registers.
"""

from dataclasses import dataclass

import numpy as np
from xdsl.ir import SSAValue

from ....dialects.tensor import DType
from ....uint4 import UINT4
from ...compilation import Compilation
from ...to_kernel.builder import Tensor
from ...to_kernel.scalar import Scalar
from ..axes import ProductAxes
from .forms import Dequantised, Read, emit, has_seven_bits, is_byte, is_code
from .left_factors import LeftFactors
from .matrices import QuantisedMatrix

# How many codes share a 32-bit word.
BYTES, NIBBLES = 4, 8


@dataclass(frozen=True)
class QuantisedProduct:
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
        return self.dtype is DType.f32 and self._has_whole(BYTES)

    def _has_whole(self, word: int) -> bool:
        """Whether each group fills whole words. A single one is padded."""
        _, groups, length = self.matrix.codes.shape
        return groups == 1 or length % word == 0

    def _stored(self, part: str, array: np.ndarray) -> Tensor:
        return self.left.b.weight(self.compilation.weights.add(self.name + part, array))

    def of_floats(self) -> Scalar:
        matrix = self.matrix
        origin, stored, word = matrix.origin(0, 15), UINT4, NIBBLES
        if origin is None or not self._has_whole(word):
            origin, stored, word = matrix.origin(-128, 127), np.dtype(np.int8), BYTES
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
        padding = input.zero if self.left.contract.lhs.padded else 0
        if has_seven_bits(input.codes.tensor) and is_code(padding, DType.u7):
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
            words = self.left.in_words(dtype, BYTES)
            codes = words.padded(matrix.moved(origin)).view(np.int8)
            return words.dot([self._stored("", codes)], self.columns)
        words, lows = self.left.in_words(dtype, NIBBLES), (lowest - origin)[..., 0].astype(np.int8)
        codes, steps = words.padded(matrix.moved(lowest)), np.ones(lows.shape, np.uint8)
        parts = {"": codes.view(UINT4), ".steps": steps, ".lows": lows}
        return words.dot([self._stored(*part) for part in parts.items()], self.columns)
