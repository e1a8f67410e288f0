"""A product's left factor as runs of equal length, so that it can be narrowed once for all uses."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ....dialects.index import Expr, Shape, flatten, lies_within
from ....dialects.kernel import ContractOp, KernelOp
from ....dialects.tensor import DType
from ...to_kernel.builder import KernelBuilder, Tensor
from ...to_kernel.scalar import Scalar
from ..axes import Axes, ProductAxes
from .rewrites import SHORTEST_ROW

# A run is padded to whole vectors of floats.
STEP = 16
# Scaling a group's sums costs as much as multiplying so many more of its numbers.
GROUP_COST = 8


@dataclass(frozen=True)
class Runs:
    """A left factor as runs, cut into groups. A run is a matrix row, or one pixel's channels."""

    b: KernelBuilder
    contract: ContractOp
    shape: Shape
    """The shape of the grid of runs, without the axis along a run."""
    length: int
    groups: int
    group: int
    element: Callable[[Shape, Expr], Scalar]
    """Gives the element of a run at a position below `length`."""
    run_at: Callable[[Axes], Shape]
    """Gives the index of the run that the product reads at some axes."""

    @staticmethod
    def of(
        b: KernelBuilder,
        kernel: KernelOp,
        contract: ContractOp,
        longest_group: int | None,
        step: int = STEP,
    ) -> Runs | None:
        """The runs of a product's left factor, or None unless each tap reads one whole run."""
        lhs, length = contract.lhs, contract.extents[-1].evaluate({})
        source, roles = Tensor(b, lhs.source), ProductAxes.of(kernel)
        if length < SHORTEST_ROW or not source.rank:
            return None
        cut = _cut(length, longest_group, step)
        if not contract.is_convolution and not lhs.padded:

            def in_row(run: Shape, k: Expr) -> Scalar:
                return source[lhs.index(roles.at(*run) | {contract.axes[0]: k})]

            def row_at(axes: Axes) -> Shape:
                return axes.position(roles.batch), axes.position(roles.rows)

            return Runs(b, contract, roles.extents[:2], length, *cut, in_row, row_at)

        def pixel_at(axes: Axes) -> Shape:
            *pixel, channel = lhs.index(axes)
            return *pixel, (channel - axes[contract.axes[-1]]) // length

        def in_pixel(run: Shape, k: Expr) -> Scalar:
            return source[*run[:-1], run[-1] * length + k]

        axes = Axes()
        k, run = axes[contract.axes[-1]], pixel_at(axes)
        runs, rest = divmod(source.shape[-1], length)
        is_whole = rest == 0 and lhs.index(axes)[-1] == run[-1] * length + k
        if not is_whole or any(x.depends_on(k) for x in run) or not lies_within(run[-1], runs):
            return None
        return Runs(b, contract, (*source.shape[:-1], runs), length, *cut, in_pixel, pixel_at)

    @property
    def grouped_shape(self) -> Shape:
        return *self.shape, Expr.of(self.groups), Expr.of(self.group)

    def narrowed(self, element: Callable[[Shape, Expr], Scalar], dtype: DType) -> Tensor:
        """A tensor of `grouped_shape` that holds `element`, with zeros in the padding."""
        tensor = self.b.map(self.grouped_shape, self._grouped(element), dtype)
        tensor.value.name_hint = f"{tensor.value.name_hint or 'input'}.{dtype.name}"
        return tensor

    def _grouped(self, element: Callable[[Shape, Expr], Scalar]) -> Callable[..., Scalar]:
        if self.groups * self.group == self.length:
            return lambda *i: element(i[:-2], i[-2] * self.group + i[-1])
        copy = self.b.map([*self.shape, self.length], lambda *i: element(i[:-1], i[-1]))
        return lambda *i: self.b.load(copy, [*i[:-2], i[-2] * self.group + i[-1]], padded=True)

    def padded(self, rows: np.ndarray) -> np.ndarray:
        """Pads rows of weights with zeros, so that each tap's part is as long as a padded run."""
        taps = rows.reshape(len(rows), -1, self.length)
        return _padded(taps, self.groups * self.group).reshape(len(rows), -1)

    def dot(self, lhs: Tensor, rhs: Sequence[Tensor], row: Callable[[Axes], Expr]) -> Scalar:
        """Builds the `kernel.dot`.

        `rhs` is a weight with `padded` rows, which its steps and its lows follow if it has any.
        """
        b, contract = self.b, self.contract
        axes, extents = b.inside(contract), (*contract.extents[:-1], *self.grouped_shape[-2:])

        def loads(*point: Expr) -> Sequence[Scalar]:
            *taps, group, k = point
            axes.update(zip(contract.axes, [*taps, Expr()], strict=True))
            at, is_padded = (*self.run_at(axes), group), contract.lhs.padded is not None
            place = row(axes), flatten(point, extents)
            return [
                b.load(lhs, [*at, k], is_padded),
                b.dequantise(rhs, *place) if rhs[1:] else rhs[0][place],
            ]

        return b.dot(extents, loads)


def padded_rows(table: np.ndarray, longest_group: int | None, step: int = STEP) -> np.ndarray:
    return _padded(table, math.prod(_cut(table.shape[-1], longest_group, step)))


def _padded(array: np.ndarray, length: int) -> np.ndarray:
    zeros = np.zeros((*array.shape[:-1], length - array.shape[-1]), array.dtype)
    return np.concatenate([array, zeros], -1) if zeros.size else array


def _cut(length: int, longest: int | None, step: int) -> tuple[int, int]:
    """Cuts a run into groups at the least cost. Returns their number and their length."""
    whole = math.ceil(length / step) * step
    lengths = range(min(longest, whole), 0, -step) if longest else [whole]
    group = min(lengths, key=lambda n: math.ceil(length / n) * (n + GROUP_COST))
    return math.ceil(length / group), group
