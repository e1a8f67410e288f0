"""Builds `kernel` ops from Python formulas.

b.map(x.shape[:1], lambda i: b.sum(x.shape[1:], lambda j: x[i, j] * x[i, j]))
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, cast

from xdsl.builder import Builder
from xdsl.dialects.builtin import IndexType, IntAttr, ModuleOp, StringAttr, UnitAttr, i64
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint

from ...dialects import graph, kernel
from ...dialects.aten.call import Number
from ...dialects.index import Expr, Index, Shape, at_most, flatten, product, size, unbroadcast
from ...dialects.source import Source
from ...dialects.syntax import ExprsAttr, data_size_name
from ...dialects.tensor import DType, TensorType, type_of
from ..compilation import Weights
from ..kernel.axes import Axes
from .scalar import Scalar

Formula: TypeAlias = Callable[..., Scalar]
Factors: TypeAlias = Callable[..., tuple[Scalar, Scalar]]
Update: TypeAlias = Callable[..., tuple[Sequence[Index], Scalar]]
Step: TypeAlias = Callable[..., Sequence["Tensor"]]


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
    """Builds kernels, and inserts them before `origin`, the op that they replace."""

    def __init__(self, outer: Builder, origin: Operation, weights: Weights | None = None) -> None:
        self.origin = origin
        self.weights = weights or Weights()
        """The constants that a formula may depend on."""
        self._outer = outer
        self._body = Builder(InsertPoint.before(origin))
        self._axes = Axes()

    @property
    def result(self) -> TensorType:
        return type_of(self.origin.results[0])

    @property
    def axes(self) -> Axes:
        return self._axes

    def insert(self, op: Operation) -> Operation:
        """Add an op to the body that is being built."""
        return self._body.insert(op)

    def wrap(self, value: SSAValue, dtype: DType | None = None) -> Scalar:
        """A value of that body as a `Scalar`."""
        return Scalar(self._body, value, dtype or DType.of_scalar(value.type))

    def inside(self, op: Operation) -> Axes:
        """Move the insertion point before `op` in a kernel's body. Returns the builder's `Axes`."""
        self._body.insertion_point = InsertPoint.before(op)
        return self._axes

    def weight(self, op: graph.WeightOp) -> Tensor:
        return Tensor(self, self._outer.insert(op).result)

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

    def fill(self, shape: Sequence[Index], number: Number, dtype: DType) -> Tensor:
        return self.map(shape, lambda *_: self.scalar(number, dtype), dtype)

    def empty(self, shape: Shape, dtype: DType) -> Tensor:
        """A tensor of which no element is written yet."""
        type, zero = TensorType.of(dtype, shape), [0] * len(shape)
        return self.scatter("distinct", type, (Expr(),), lambda _: (zero, self.scalar(0, dtype)))

    def scan(
        self, mode: kernel.ScanMode, extents: Shape, formula: Formula, dtype: DType, along: int = -1
    ) -> Tensor:
        """Running sums, or other reductions, along one axis."""
        if product(extents) == 0:
            return self.fill(extents, 0, dtype)
        block, _ = self._block(extents, lambda *index: [formula(*index).to(dtype)], "i")
        op = kernel.ScanOp.over(
            extents, block, [TensorType.of(dtype, extents)], mode=StringAttr(mode)
        )
        op.along = IntAttr(along % len(extents)) if (along + 1) % len(extents) else None
        return Tensor(self, self._outer.insert(op).result)

    def sort(self, keys: Tensor, mode: kernel.SortMode, first: Index | None = None) -> Tensor:
        """An argsort of each row of signed integer `keys`, or of only the `first` positions."""
        if product(keys.shape) == 0:
            return self.fill(keys.shape, 0, DType.i64)
        block, _ = self._block(keys.shape, lambda *index: [keys[index]], "i")
        type = TensorType.of(DType.i64, keys.shape)
        op = kernel.SortOp.over(keys.shape, block, [type], mode=StringAttr(mode))
        op.first = None if first is None else ExprsAttr((Expr.of(first),))
        return Tensor(self, self._outer.insert(op).result)

    def fourier(
        self, mode: kernel.FourierMode, extents: Shape, parts: Callable[..., Sequence[Scalar]]
    ) -> Tensor:
        """The transform along the second of three axes. Its parts lie along a new first axis."""
        shape, dtype = kernel.FourierOp.result_shape(mode, extents), self.result.dtype
        if product(extents) == 0:
            return self.fill(shape, 0, dtype)
        block, _ = self._block(extents, parts, "i")
        type = TensorType.of(dtype, shape)
        op = kernel.FourierOp.over(extents, block, [type], mode=StringAttr(mode))
        return Tensor(self, self._outer.insert(op).result)

    def eliminate(self, mode: kernel.EliminationMode, extents: Shape, formula: Formula) -> Tensor:
        """Gaussian elimination along the last two axes, in float64."""
        if product(extents) == 0:
            return self.fill(extents, 0, DType.f64)
        block, _ = self._block(extents, lambda *index: [formula(*index).to(DType.f64)], "i")
        type = TensorType.of(DType.f64, extents)
        op = kernel.EliminateOp.over(extents, block, [type], mode=StringAttr(mode))
        return Tensor(self, self._outer.insert(op).result)

    def scatter(
        self, mode: kernel.ScatterMode, base: Tensor | TensorType, extents: Shape, update: Update
    ) -> Tensor:
        """`base`, after each point of `extents` has set an element or combined with it.

        A type stands for an empty base.
        """

        def position_and_value(*point: Expr) -> list[Scalar]:
            index, value = update(*point)
            return [self._index(flatten(index, base.shape)), value.to(base.dtype)]

        if product(extents) == 0 and isinstance(base, Tensor):
            return base
        block, _ = self._block(extents, position_and_value, "i")
        start = base.value if isinstance(base, Tensor) else base
        op = kernel.ScatterOp.into(start, extents, block, mode=StringAttr(mode))
        return Tensor(self, self._outer.insert(op).result)

    def repeat(
        self,
        rounds: Index | None,
        initial: Sequence[Tensor],
        step: Step,
        counter: Expr | None = None,
    ) -> list[Tensor]:
        """Build a loop of `rounds` iterations, or else for as long as the first tensor is true.

        `step(round, *tensors)` gives the next tensors.
        """
        counter, values = counter or self.new_size("round"), [x.value for x in initial]
        block = Block(arg_types=[value.type for value in values])
        op = self._outer.insert(graph.RepeatOp(str(counter), rounds, values, block))
        outside, self._outer.insertion_point = (
            self._outer.insertion_point,
            InsertPoint.at_end(block),
        )
        following = step(counter, *(Tensor(self, argument) for argument in block.args))
        self._outer.insert(graph.YieldOp([tensor.value for tensor in following]))
        self._outer.insertion_point = outside
        return [Tensor(self, result) for result in op.results]

    def branch(
        self, condition: Tensor, if_true: Callable[[], Tensor], if_false: Callable[[], Tensor]
    ) -> Tensor:
        """Build a `graph.if` from two functions. Only the chosen branch's kernels are run."""
        outside, blocks, types = self._outer.insertion_point, [Block(), Block()], []
        for block, build in zip(blocks, (if_true, if_false), strict=True):
            self._outer.insertion_point = InsertPoint.at_end(block)
            self._outer.insert(graph.YieldOp([result := build().value]))
            types = [type_of(result)]
        self._outer.insertion_point = outside
        return Tensor(
            self, self._outer.insert(graph.IfOp(condition.value, blocks, types)).results[0]
        )

    def size_from_data(self, count: Tensor, name: str) -> Expr:
        """Define a data-dependent size from the single i64 in `count`."""
        self.define_size(defined := self.new_size(name), count)
        return defined

    def define_size(self, new: Expr, count: Tensor, most: Expr | None = None) -> None:
        self._outer.insert(graph.SizeOp(str(new), count.value, most))

    def new_size(self, name: str) -> Expr:
        """A data-dependent size that the function does not have yet."""
        function = graph.FuncOp.of(cast(ModuleOp, self.origin.get_toplevel_object()))
        declaring = graph.SizeOp, graph.RepeatOp
        taken = {
            op.size_name.data for op in graph.ops_in(function.block) if isinstance(op, declaring)
        }
        return size(data_size_name(name, taken))

    def reduce(
        self,
        combiner: kernel.Combiner,
        extents: Shape,
        formula: Formula,
        first: Scalar | None = None,
    ) -> Scalar:
        block, (value,) = self._block(extents, lambda *index: [formula(*index)], "k")
        op = kernel.ReduceOp.over(extents, block, [value.value.type], combiner=StringAttr(combiner))
        op.operands = [] if first is None else [first.value]
        return self._scalar(op, value.dtype.computed)

    def sum(self, extents: Sequence[Index], formula: Formula, dtype: DType) -> Scalar:
        """The sum of `formula` over `extents`. Halves are summed in float32, and bools by `or`."""
        dtype = dtype.computed
        return self.reduce("sum", tuple(map(Expr.of, extents)), lambda *k: formula(*k).to(dtype))

    def contract(self, extents: Shape, factors: Factors) -> Scalar:
        return self._product(kernel.ContractOp, extents, factors, "k")

    def dot(self, extents: Shape, loads: Callable[..., Sequence[Scalar]]) -> Scalar:
        block, values = self._block(extents, loads, "k")
        type = kernel.DotOp.sum_type([x.value for x in values])
        return self._scalar(kernel.DotOp.over(extents, block, [type]), DType.of_scalar(type))

    def dequantise(self, parts: Sequence[Tensor], column: Expr, k: Expr) -> Scalar:
        """The right factor of a `dot`, from the tensors of its codes, its steps and its lows."""
        codes, steps, lows = parts
        group = k // (codes.shape[1] // steps.shape[1])
        loads = codes[column, k], steps[column, group], lows[column, group]
        return self._scalar(kernel.DequantiseOp(*(x.value for x in loads)), lows.dtype)

    def attention(self, keys: Expr, score_and_value: Factors, is_safe: bool = True) -> Scalar:
        flags = {"safe": UnitAttr()} if is_safe else {}
        return self._product(kernel.AttentionOp, (keys,), score_and_value, "key", **flags)

    def _product(
        self,
        op: type[kernel.ProductOp],
        extents: Shape,
        factors: Factors,
        axis_name: str,
        **flags: UnitAttr,
    ) -> Scalar:
        block, (first, _) = self._block(extents, factors, axis_name)
        return self._scalar(
            op.over(extents, block, [first.value.type], **flags), first.dtype.computed
        )

    def load(self, tensor: Tensor, index: Sequence[Index], padded: bool = False) -> Scalar:
        exprs, flag = [Expr.of(position) for position in index], UnitAttr() if padded else None
        load = kernel.LoadOp.of(tensor.value, exprs, self._axes.by_variable, flag)
        return self._scalar(load, tensor.dtype)

    def scalar(self, number: Number, dtype: DType) -> Scalar:
        """A literal, or the value of an expression over sizes and axes."""
        if not isinstance(number, Expr):
            return Scalar.constant(self._body, number, dtype)
        if number.constant is not None:
            return self.scalar(number.constant, dtype)
        return self._index(number).to(dtype)

    def integer(self, number: Index) -> Scalar:
        return self.scalar(number, DType.i64)

    def _index(self, expr: Expr) -> Scalar:
        return self._scalar(kernel.IndexOp.at([expr], self._axes.by_variable, i64), DType.i64)

    def operand(self, value: Tensor | Number, index: Shape, dtype: DType) -> Scalar:
        """An operand of an element-wise operator: a number, or a tensor that is broadcast."""
        if isinstance(value, Tensor):
            return value.broadcast(*index).to(dtype)
        return self.scalar(value, dtype)

    def position(self, value: Scalar, extent: Expr) -> Expr:
        """Use the integer `value` as an index below `extent`. `check` its range first."""
        op = self._body.insert(kernel.PositionOp(value.to(DType.i64).value, extent))
        return self._axes.declare(op.result, extent)

    def check(self, indices: Tensor, lowest: Index, limit: Expr, subject: str) -> None:
        """Make the call fail unless all of `indices` lie in `[lowest, limit)`."""
        bounds = ExprsAttr((Expr.of(lowest), limit))
        self._check(indices.shape, lambda *i: indices[i].to(DType.i64), f"got {subject}", bounds)

    def ensure(self, extents: Shape, holds: Formula, otherwise: str) -> None:
        """Make the call fail unless a formula is true everywhere."""
        self._check(extents, lambda *i: holds(*i).to(DType.bool), otherwise, None)

    def _check(self, extents: Shape, formula: Formula, what: str, bounds: ExprsAttr | None) -> None:
        if product(extents) != 0:
            block, _ = self._block(extents, lambda *index: [formula(*index)], "i")
            op = kernel.CheckOp.over(extents, block, [], message=StringAttr(f"{self._who} {what}"))
            self._outer.insert(op).bounds = bounds

    def require(self, slack: Index, what: str) -> None:
        """Refuse calls whose sizes make `slack` negative."""
        if not at_most(0, slack):
            self._outer.insert(graph.RequireOp(Expr.of(slack), f"{self._who} needs {what}"))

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
