"""Builds `kernel` ops from Python formulas.

b.map(x.shape[:1], lambda i: b.sum(x.shape[1:], lambda j: x[i, j] * x[i, j]))
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from xdsl.builder import Builder
from xdsl.dialects.builtin import IndexType, StringAttr, i64
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint

from ..dialects import graph, kernel
from ..dialects.aten.call import Number
from ..dialects.index import Expr, Index, Shape, at_most, flatten, product, unbroadcast
from ..dialects.source import Source
from ..dialects.syntax import ExprsAttr
from ..dialects.tensor import DType, TensorType, type_of
from .axes import Axes
from .scalar import Scalar

Formula: TypeAlias = Callable[..., Scalar]
Factors: TypeAlias = Callable[[Expr], tuple[Scalar, Scalar]]
Update: TypeAlias = Callable[..., tuple[Sequence[Index], Scalar]]

# Adding n floats one by one loses up to n roundings. Longer sums are split, or kept in float64.
LONGEST_FLOAT32_SUM = 4096


@dataclass(frozen=True)
class Tensor:
    builder: KernelBuilder
    value: SSAValue

    @property
    def dtype(self) -> DType:
        return type_of(self.value).dtype

    @property
    def shape(self) -> Shape:
        return type_of(self.value).shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: Index | Sequence[Index]) -> Scalar:
        return self.builder.load(self, index if isinstance(index, Sequence) else [index])

    def broadcast(self, *index: Index) -> Scalar:
        """The element at an index into a shape that this tensor broadcasts to."""
        return self[unbroadcast(index, self.shape)]

    def copy(self, dtype: DType | None = None) -> Tensor:
        return self.builder.map(self.shape, self.broadcast, dtype or self.dtype)


class KernelBuilder:
    """Inserts kernels before `origin`, the op that they stand for."""

    def __init__(self, outer: Builder, origin: Operation) -> None:
        self.origin = origin
        self._outer = outer
        self._body = Builder(InsertPoint.before(origin))
        self._axes = Axes()

    @property
    def result(self) -> TensorType:
        return type_of(self.origin.results[0])

    def map(self, shape: Sequence[Index], formula: Formula, dtype: DType | None = None) -> Tensor:
        extents = tuple(map(Expr.of, shape))

        def element(*index: Expr) -> list[Scalar]:
            if product(extents) == 0:  # never evaluated, and its formula may have nothing to read
                return [self.scalar(0, dtype or self.result.dtype)]
            value = formula(*index)
            return [value.to(dtype or value.dtype)]

        block, (value,) = self._block(extents, element, "i")
        op = kernel.MapOp.over(extents, block, [TensorType.of(value.dtype, extents)])
        return Tensor(self, self._outer.insert(op).result)

    def define(self, formula: Formula) -> Tensor:
        """A map with the shape and dtype of the operator's result."""
        return self.map(self.result.shape, formula, self.result.dtype)

    def scan(self, extents: Shape, formula: Formula) -> Tensor:
        """Running sums along the last axis."""
        block, (value,) = self._block(extents, lambda *index: [formula(*index)], "i")
        op = kernel.ScanOp.over(extents, block, [TensorType.of(value.dtype, extents)])
        return Tensor(self, self._outer.insert(op).result)

    def scatter(self, base: Tensor, extents: Shape, update: Update, accumulate: bool) -> Tensor:
        """`base`, after each point of `extents` has set or added to one of its elements."""

        def position_and_value(*point: Expr) -> list[Scalar]:
            index, value = update(*point)
            return [self.scalar(flatten(index, base.shape), DType.i64), value.to(base.dtype)]

        if product(extents) == 0:
            return base.copy()
        block, _ = self._block(extents, position_and_value, "i")
        op = kernel.ScatterOp.into(base.value, extents, block, accumulate)
        return Tensor(self, self._outer.insert(op).result)

    def reduce(self, combiner: kernel.Combiner, extents: Shape, formula: Formula) -> Scalar:
        block, (value,) = self._block(extents, lambda *index: [formula(*index)], "k")
        op = kernel.ReduceOp.over(extents, block, [value.value.type], combiner=StringAttr(combiner))
        return self._scalar(op, value.dtype.computed)

    def sum(self, extents: Shape, formula: Formula, dtype: DType) -> Scalar:
        dtype = dtype.computed
        long = dtype.is_float and not at_most(product(extents), LONGEST_FLOAT32_SUM)
        total = DType.f64 if long else DType.i64 if dtype is DType.bool else dtype
        return self.reduce("sum", extents, lambda *k: formula(*k).to(dtype).to(total)).to(dtype)

    def contract(self, depth: Expr, factors: Factors) -> Scalar:
        return self._product(kernel.ContractOp, depth, factors, "k")

    def attend(self, keys: Expr, score_and_value: Factors) -> Scalar:
        return self._product(kernel.AttendOp, keys, score_and_value, "key")

    def _product(
        self, op: type[kernel.ProductOp], extent: Expr, factors: Factors, axis_name: str
    ) -> Scalar:
        block, (first, _) = self._block((extent,), factors, axis_name)
        return self._scalar(op.over((extent,), block, [first.value.type]), first.dtype.computed)

    def load(self, tensor: Tensor, index: Sequence[Index]) -> Scalar:
        exprs = [Expr.of(position) for position in index]
        load = kernel.LoadOp.of(tensor.value, exprs, self._axes.by_variable)
        return self._scalar(load, tensor.dtype)

    def scalar(self, number: Number, dtype: DType) -> Scalar:
        """A literal, or the value of an expression over sizes and axes."""
        if not isinstance(number, Expr):
            return Scalar.constant(self._body, number, dtype)
        if number.constant is not None:
            return self.scalar(number.constant, dtype)
        op = kernel.IndexOp.at([number], self._axes.by_variable, i64)
        return self._scalar(op, DType.i64).to(dtype)

    def operand(self, value: Tensor | Number, index: Shape, dtype: DType) -> Scalar:
        """An operand of an element-wise operator: a number, or a tensor that is broadcast."""
        if isinstance(value, Tensor):
            return value.broadcast(*index).to(dtype)
        return self.scalar(value, dtype)

    def position(self, value: Scalar, extent: Expr) -> Expr:
        """An index that comes from data. `check` it first."""
        op = self._body.insert(kernel.PositionOp(value.to(DType.i64).value, extent))
        return self._axes.declare(op.result, extent)

    def check(self, indices: Tensor, lowest: Index, limit: Expr, subject: str) -> None:
        """Make the call fail unless all of `indices` lie in `[lowest, limit)`."""
        block, _ = self._block(indices.shape, lambda *i: [indices[i].to(DType.i64)], "i")
        bounds = ExprsAttr((Expr.of(lowest), limit))
        message = StringAttr(f"{self._who} got {subject}")
        self._outer.insert(
            kernel.CheckOp.over(indices.shape, block, [], bounds=bounds, message=message)
        )

    def require(self, slack: Expr, what: str) -> None:
        """Refuse calls whose sizes make `slack` negative."""
        if not at_most(0, slack):
            self._outer.insert(graph.RequireOp(slack, f"{self._who} needs {what}"))

    @property
    def _who(self) -> str:
        return f"{self.origin.name} at {Source.of(self.origin)}"

    def _scalar(self, op: Operation, dtype: DType) -> Scalar:
        return Scalar(self._body, self._body.insert(op).results[0], dtype)

    def _block(
        self, extents: Shape, fill: Callable[..., Sequence[Scalar]], axis_name: str
    ) -> tuple[Block, Sequence[Scalar]]:
        block = Block(arg_types=[IndexType()] * len(extents))
        for axis in block.args:
            axis.name_hint = f"{axis_name}{axis.index}" if len(extents) > 1 else axis_name
        outside = self._body.insertion_point
        self._body.insertion_point = InsertPoint.at_end(block)
        values = fill(*self._axes.declare_block(block, extents))
        block.add_op(kernel.YieldOp(*(value.value for value in values)))
        self._body.insertion_point = outside
        return block, values
