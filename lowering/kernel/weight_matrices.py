"""The right factor of a product, as NumPy matrices, if it is a weight."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from ...dialects.graph import RepeatOp
from ...dialects.index import Expr, flatten, product, size
from ...dialects.kernel import LoadOp, ProductOp, kernel_of
from ..compilation import Weights, read_weight, weight_name
from .axes import Axes, ProductAxes, extent_of


@dataclass(frozen=True)
class WeightMatrices:
    weight: np.ndarray
    offset: Expr
    """The offset of an element in the weight, in terms of the `variables`."""
    variables: tuple[Expr, ...]
    extents: tuple[int, ...]
    shape: tuple[int, int, int]
    """The number of matrices, their depth (K) and their columns (N)."""
    rounds: dict[Expr, Expr]
    """Maps the enclosing loop's counter to its bound, if each iteration reads its own matrix."""

    @staticmethod
    def of(op: ProductOp, roles: ProductAxes, weights: Weights) -> WeightMatrices | None:
        axes, rounds = Axes(), _rounds_read_by(op.rhs)
        order = [*roles.batch, *op.axes, *roles.columns]
        variables = *rounds, *(axes[axis] for axis in order)
        offset, weight = axes.offset(op.rhs), weights.of(op.rhs.source)
        extents = tuple(x.constant or 0 for x in (*rounds.values(), *map(extent_of, order)))
        sizes = {Expr.of(variable) for variable in offset.variables if variable.is_size}
        if weight is None or not all(extents) or sizes - rounds.keys():
            return None
        batches = math.prod(extents[: len(rounds) + len(roles.batch)])
        shape = batches, product(op.extents).evaluate({}), roles.extents[2].evaluate({})
        return WeightMatrices(weight, offset, variables, extents, shape, rounds)

    @property
    def key(self) -> tuple[object, ...]:
        """A key that is equal for products that read one weight alike."""
        return self.offset, self.extents, self.shape

    def read(self) -> np.ndarray:
        elements = read_weight(self.weight, self.offset, self.variables, list(self.extents))
        return elements.reshape(self.shape)

    def rows(self) -> np.ndarray:
        """The weights as a matrix with one row for each `column`."""
        return self.read().swapaxes(1, 2).reshape(-1, self.shape[1])

    def rows_read(self) -> np.ndarray:
        """Which row of a weight `[column, k]` is each column of each matrix. Fusion may permute."""
        numbers = np.arange(len(self.weight))
        row = self.offset // self.weight.shape[1]
        return replace(self, weight=numbers, offset=row).read()[:, 0]

    def batch(self, roles: ProductAxes, axes: Axes) -> Expr:
        """The index of the matrix that the product reads at `axes`."""
        index = [*self.rounds, axes.position(roles.batch)]
        return flatten(index, [*self.rounds.values(), roles.extents[0]])

    def column(self, roles: ProductAxes, axes: Axes) -> Expr:
        """The index of the column that the product reads at `axes`, counted over all matrices."""
        return self.batch(roles, axes) * self.shape[2] + axes.position(roles.columns)


def _rounds_read_by(load: LoadOp) -> dict[Expr, Expr]:
    kernel = kernel_of(load)
    loop = kernel and kernel.parent_op()
    if not isinstance(loop, RepeatOp) or loop.bound is None:
        return {}
    counter = size(loop.size_name.data)
    return {counter: loop.bound.data[0]} if Axes().offset(load).depends_on(counter) else {}


def layout_key(op: ProductOp, matrices: WeightMatrices) -> str:
    """A key that is equal for products that can share one packed weight, in any variant."""
    return repr((weight_name(op.rhs.source), op.name, *matrices.key))
