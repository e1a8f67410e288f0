"""Brings a product's left factor into the form that a `kernel.dot` reads."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter

from ....dialects.index import Expr, Shape, flatten
from ....dialects.kernel import ContractOp, KernelOp, LoadOp
from ....dialects.tensor import DType
from ...to_kernel.builder import Formula, KernelBuilder, Tensor
from ...to_kernel.operators.placements import padded
from ...to_kernel.scalar import Scalar
from ..axes import Axes, extent_of
from ..precision.runs import Runs
from .forms import Dequantised, emit


@dataclass(frozen=True)
class LeftFactors:
    """Makes the tensors for one product. `made` has those of all, as Q, K and V can share them."""

    b: KernelBuilder
    rewriter: PatternRewriter
    kernel: KernelOp
    contract: ContractOp
    made: dict[Hashable, SSAValue]

    @property
    def has_runs(self) -> bool:
        return Runs.of(self.b, self.kernel, self.contract, None) is not None

    def read_codes(self, form: Dequantised, dtype: DType) -> int:
        """Makes the contract read the codes as `dtype`. Returns what that has added to them."""
        b, lhs = self.b, self.contract.lhs
        shift = 0 if dtype is DType.u7 else int(dtype.limits[0] - form.dtype.limits[0])
        axes, shape, codes = Axes(), lhs.source_type.shape, Tensor(b, form.codes.tensor)
        index, is_padded = lhs.index(axes), lhs.padded
        if lhs.unproved(index) and form.zero != -shift:
            (codes, index), is_padded = self._bordered(form, dtype, shift, axes), None
        elif (codes.shape, form.codes.index, codes.dtype, shift) != (shape, form.index, dtype, 0):
            codes = self._map(lhs.source, shape, lambda *i: form.at(i).code(b) + shift, dtype)
        self.rewriter.replace(lhs, LoadOp.of(codes.value, index, axes.by_variable, is_padded))
        return shift

    def _bordered(
        self, form: Dequantised, dtype: DType, shift: int, axes: Axes
    ) -> tuple[Tensor, Shape]:
        """A copy of the codes with all the padding that the product reads, and its index there.

        The padding is the zero point. A padded load gives 0, so that is taken out and put back.
        """
        b, lhs = self.b, self.contract.lhs
        index, shape = lhs.index(axes), list(lhs.source_type.shape)

        def zero(index: Sequence[Expr]) -> Scalar:
            return emit(b, form.at(tuple(index)).zero, form.dtype)

        def difference(*i: Expr) -> Scalar:
            return form.at(i).code(b) - zero(i)

        def element(*i: Expr) -> Scalar:
            at = [x + start for x, start in zip(i, starts, strict=True)]
            return b.load(differences, at, padded=True) + zero(at) + shift

        differences = self._map((lhs.source, "differences"), shape, difference, form.dtype)
        last = {v: extent_of(x) - 1 for v, x in axes.by_variable.items()}
        starts = [Expr()] * len(shape)
        for n in lhs.unproved(index):
            starts[n] = index[n].substitute(dict.fromkeys(last, Expr()))
            shape[n] = index[n].substitute(last) - starts[n] + 1
        copy = self._map((differences.value, *starts), shape, element, dtype)
        return copy, tuple(x - start for x, start in zip(index, starts, strict=True))

    def row_sums(self, shape: Shape, point: Callable[..., dict[SSAValue, Expr]]) -> Tensor:
        """The sum of the codes that the product reads, at each `point` in `shape`."""
        b, lhs, summed = self.b, self.contract.lhs, self.contract.axes

        def total(*i: Expr) -> Scalar:
            def code(*k: Expr) -> Scalar:
                index = lhs.index(point(*i) | dict(zip(summed, k, strict=True)))
                return b.load(Tensor(b, lhs.source), index, lhs.padded is not None)

            return b.sum(self.contract.extents, code, DType.i32)

        return b.map(shape, total, DType.i32)

    def in_words(self, dtype: DType, word: int) -> Words:
        """The left factor as runs of `dtype`, padded with zeros to a multiple of `word`."""
        b, lhs, k = self.b, self.contract.lhs, self.contract.axes[-1]
        runs, source, axes = Runs.of(b, self.kernel, self.contract, None), lhs.source, Axes()
        assert runs is not None
        *outer, last = lhs.index(axes)
        is_whole = (last, lhs.source_type.shape[-1]) == (axes[k], runs.length)
        if is_whole and runs.length % word == 0 and not any(x.depends_on(last) for x in outer):
            tensor = Tensor(b, source)
            if tensor.dtype is not dtype:
                tensor = self._map(source, tensor.shape, tensor.broadcast, dtype)
            return Words(self.contract, tensor, lambda axes: lhs.index(axes)[:-1])
        copy = b.map([*runs.shape, runs.length], lambda *i: runs.element(i[:-1], i[-1]), dtype)
        if rest := -runs.length % word:
            copy = padded(copy, [*runs.shape, runs.length + rest], [0] * copy.rank, 0)
        return Words(self.contract, copy, runs.run_at)

    def _map(self, key: Hashable, shape: Sequence[Expr], formula: Formula, dtype: DType) -> Tensor:
        if (key := (self.kernel.parent, key, *shape, dtype)) not in self.made:
            self.made[key] = self.b.map(shape, formula, dtype).value
        return Tensor(self.b, self.made[key])


@dataclass(frozen=True)
class Words:
    """A left factor whose last axis is the product's, in whole words."""

    contract: ContractOp
    tensor: Tensor
    run_at: Callable[[Axes], Shape]

    def padded(self, rows: np.ndarray) -> np.ndarray:
        """Rows of weights, with each tap's part as long as a run."""
        length, whole = (x[-1].evaluate({}) for x in (self.contract.extents, self.tensor.shape))
        taps = np.pad(rows.reshape(-1, length), [(0, 0), (0, whole - length)])
        return taps.reshape(len(rows), -1)

    def dot(self, weight: Sequence[Tensor], columns: Sequence[SSAValue]) -> Scalar:
        """The product with `padded` rows of codes, which their steps and lows may follow."""
        b, contract = self.tensor.builder, self.contract
        axes, extents = b.inside(contract), (*contract.extents[:-1], self.tensor.shape[-1])

        def loads(*point: Expr) -> list[Scalar]:
            axes.update(zip(contract.axes, [*point[:-1], Expr()], strict=True))
            index, is_padded = [*self.run_at(axes), point[-1]], contract.lhs.padded is not None
            place = axes.position(columns), flatten(point, extents)
            left = b.load(self.tensor, index, is_padded)
            return [left, b.dequantise(weight, *place) if weight[1:] else weight[0][place]]

        return b.dot(extents, loads)
