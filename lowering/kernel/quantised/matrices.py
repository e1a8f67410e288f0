"""The numbers of a product's quantised weight, in NumPy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ....bfloat16 import without_bfloat16
from ....dialects.index import Expr, axis, flatten
from ....dialects.kernel import ContractOp
from ....dialects.tensor import shape_of
from ...compilation import Weights, read_weight
from ..axes import Axes, ProductAxes, extent_of
from .forms import Dequantised, Read, Term, varies


@dataclass(frozen=True)
class QuantisedMatrix:
    """`(codes - zero) * scale + low`, with a row for each column of the product.

    The codes are `[row, group, place in the group]`, and the others `[row, group, 1]` in float64.
    """

    codes: np.ndarray
    zero: np.ndarray
    scale: np.ndarray
    low: np.ndarray

    @staticmethod
    def of(
        form: Dequantised, contract: ContractOp, roles: ProductAxes, weights: Weights
    ) -> QuantisedMatrix | None:
        """The matrix, or None unless all of the right factor's `form` is known now."""
        axes, outer = Axes(), [*roles.batch, *roles.columns]
        form = form.at(contract.rhs.index(axes))
        reads = [x for x in (form.codes, *form.terms) if isinstance(x, Read)]
        if any(weights.of(x.tensor) is None for x in reads):
            return None
        if any(v.is_size for x in reads for at in x.index for v in at.variables):
            return None
        if not all(extent_of(x).constant for x in (*outer, *contract.axes)):
            return None
        rows, summed = ([axes[x] for x in some] for some in (outer, contract.axes))
        count = math.prod(map(_extent, rows))
        by_group, groups = _in_groups(form, summed)

        def numbers(term: Term) -> np.ndarray:
            shape = count, math.prod(map(_extent, groups)), 1
            if not isinstance(term, Read):
                return np.full(shape, term, np.float64)
            values = without_bfloat16(_read(weights, term, [*rows, *groups]))
            return values.astype(np.float64).reshape(shape)

        with np.errstate(all="ignore"):
            factors, divisors = (map(numbers, x) for x in (by_group.factors, by_group.divisors))
            scale = math.prod(factors, start=numbers(1)) / math.prod(divisors)
        codes = _read(weights, form.codes, [*rows, *summed]).view(form.dtype.numpy)
        codes = codes.reshape(*scale.shape[:2], -1)
        return QuantisedMatrix(codes, numbers(by_group.zero), scale, numbers(by_group.low))

    @property
    def is_finite(self) -> bool:
        largest = np.finfo(np.float32).max / 2**20
        return all((np.abs(x) < largest).all() for x in (self.zero, self.scale, self.low))

    @property
    def is_integral(self) -> bool:
        """Whether each row is integers times one scale, whose sums with bytes fit in an i32."""
        if self.codes.shape[1] != 1 or self.low.any() or (self.zero % 1).any():
            return False
        farthest = np.abs([x - self.zero for x in self.extremes]).max()
        return farthest * (255 + 128) * self.codes.shape[2] < 2**31

    @cached_property
    def extremes(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest code of each group."""
        least, greatest = self.codes.min(2, keepdims=True), self.codes.max(2, keepdims=True)
        return least.astype(np.int32), greatest.astype(np.int32)

    def origin(self, least: int, greatest: int) -> np.ndarray | None:
        """What to take from each group's codes to bring them into a range, or None if nothing does.

        The zero point comes as near to the middle as the range allows. In a signed range, nothing
        is then left to correct, and otherwise a power of two, which rounds nothing.
        """
        lowest, highest = self.extremes[1] - greatest, self.extremes[0] - least
        if (lowest > highest).any():
            return None
        return np.clip(np.rint(self.zero) - (least + greatest + 1) // 2, lowest, highest).astype(
            np.int32
        )

    def moved(self, origin: np.ndarray) -> np.ndarray:
        """The rows of `codes - origin`, as bytes that wrap."""
        return (self.codes.view(np.uint8) - origin.astype(np.uint8)).reshape(len(self.codes), -1)


def _in_groups(form: Dequantised, summed: Sequence[Expr]) -> tuple[Dequantised, list[Expr]]:
    """The form by groups in which only the codes vary, and the axes that count those groups."""
    if not any(varies(term, x) for term in form.terms for x in summed):
        return form, []
    *taps, k = summed
    depth = _extent(k)
    for length in (n for n in range(depth, 1, -1) if depth % n == 0):
        group, place = axis("group.", depth // length), axis("place.", length)
        cut = form.substitute({k.variables[0]: group * length + place})
        if not any(varies(term, place) for term in cut.terms):
            return cut, [*taps, group]
    return form, list(summed)


def _extent(variable: Expr) -> int:
    return math.prod(x.extent.evaluate({}) for x in variable.variables if x.extent is not None)


def _read(weights: Weights, read: Read, axes: Sequence[Expr]) -> np.ndarray:
    array, offset = weights.of(read.tensor), flatten(read.index, shape_of(read.tensor))
    assert array is not None
    return read_weight(array, offset, axes, list(map(_extent, axes)))
