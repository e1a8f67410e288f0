"""Matrix products and convolution."""

from dataclasses import dataclass

from xdsl.ir import SSAValue

from ..index import Expr, Index, Shape, product
from ..tensor import shape_of, type_of
from .call import AtenOp, Kind, Number, Parameter
from .checks import require, require_broadcast, require_shape
from .registry import operator, optional_tensor, tensor


def _require_product(op: AtenOp, lhs: SSAValue, rhs: SSAValue, rank: int) -> None:
    ranks = {type_of(value).rank for value in (lhs, rhs, op.result)}
    require(ranks == {rank}, op, f"operands and result must have rank {rank}")
    *batch, rows, depth = shape_of(lhs)
    columns = shape_of(rhs)[-1]
    require_shape(op, rhs, [*batch, depth, columns])
    require_shape(op, op.result, [*batch, rows, columns])


@operator
class MmOp(AtenOp):
    name = "aten.mm"
    input = tensor()
    mat2 = tensor()

    def verify_types(self) -> None:
        _require_product(self, self.input, self.mat2, rank=2)


@operator
class BmmOp(AtenOp):
    name = "aten.bmm"
    input = tensor()
    mat2 = tensor()

    def verify_types(self) -> None:
        _require_product(self, self.input, self.mat2, rank=3)


@operator
class AddmmOp(AtenOp):
    """beta * input + alpha * (mat1 @ mat2)"""

    name = "aten.addmm"
    input = tensor()
    mat1 = tensor()
    mat2 = tensor()
    beta = Parameter[Number](Kind.LITERAL, 1)
    alpha = Parameter[Number](Kind.LITERAL, 1)

    def verify_types(self) -> None:
        _require_product(self, self.mat1, self.mat2, rank=2)
        require_broadcast(self, self.input, self.result.type.shape)


@operator
class LinearOp(AtenOp):
    """input @ weight.T + bias, over the last axis."""

    name = "aten.linear"
    input = tensor()
    weight = tensor()
    bias = optional_tensor()

    def verify_types(self) -> None:
        require(type_of(self.weight).rank == 2, self, "the weight must have rank 2")
        features, depth = shape_of(self.weight)
        rows = shape_of(self.input)[:-1]
        require_shape(self, self.input, [*rows, depth])
        require_shape(self, self.result, [*rows, features])
        if self.bias is not None:
            require_shape(self, self.bias, [features])


@dataclass(frozen=True)
class SplitAxes:
    """Where a reshaped product's axes split: `size[:rows]` is batch, `size[columns:]` columns."""

    rows: int
    columns: int

    @staticmethod
    def of(shape: Shape, size: Shape, batched: bool) -> "SplitAxes | None":
        """Split `size`, a reshape of `shape`. None if an axis mixes rows with columns or batch."""
        ends = range(len(size) + 1)
        columns = next((n for n in ends if product(size[n:]) == shape[-1]), None)
        if columns is None or not batched:
            return None if columns is None else SplitAxes(0, columns)
        for rows in ends[: columns + 1]:
            if product(size[:rows]) == shape[0] or product(size[rows:columns]) == shape[1]:
                return SplitAxes(rows, columns)
        return None


@operator
class GemmPermuteOp(AtenOp):
    """activation(input @ other + bias).view(size).permute(dims), stored straight in that layout.

    `other` is one matrix or a batch of them. If `transposed`, it is laid out as a Linear's weight.
    `activation` is the name of an element-wise operator, followed by its further arguments.
    """

    name = "aten.gemm_permute"
    input = tensor()
    other = tensor()
    bias = optional_tensor()
    transposed = Parameter[bool](Kind.LITERAL, False)
    activation = Parameter[tuple[str | Number | None, ...]](Kind.LITERAL, ())
    size = Parameter[tuple[Index, ...]](Kind.LITERAL)
    dims = Parameter[tuple[int, ...]](Kind.LITERAL)

    @property
    def product_shape(self) -> Shape:
        return *shape_of(self.input)[:-1], shape_of(self.other)[-2 if self.transposed else -1]

    @property
    def split(self) -> SplitAxes | None:
        size = tuple(map(Expr.of, self.size))
        return SplitAxes.of(self.product_shape, size, batched=type_of(self.other).rank == 3)

    def verify_types(self) -> None:
        ranks = type_of(self.input).rank, type_of(self.other).rank
        require(ranks == (3, 3) or (ranks[0] > 0 and ranks[1] == 2), self, "the ranks do not fit")
        depth = shape_of(self.other)[-1 if self.transposed else -2]
        require_shape(self, self.input, [*self.product_shape[:-1], depth])
        if self.bias is not None:
            require_broadcast(self, self.bias, self.product_shape)
        require(self.split is not None, self, "size mixes the product's axes")
        require(sorted(self.dims) == list(range(len(self.size))), self, "dims is no permutation")
        require_shape(self, self.result, [self.size[axis] for axis in self.dims])


@operator
class ConvolutionOp(AtenOp):
    """A convolution.

    The weight is [out, in / groups, ...], or if `transposed`, [in, out / groups, ...].
    """

    name = "aten.convolution"
    input = tensor()
    weight = tensor()
    bias = Parameter[SSAValue | None](Kind.OPTIONAL_TENSOR)
    stride = Parameter[tuple[int, ...]](Kind.LITERAL)
    padding = Parameter[tuple[int, ...]](Kind.LITERAL)
    dilation = Parameter[tuple[int, ...]](Kind.LITERAL)
    transposed = Parameter[bool](Kind.LITERAL)
    output_padding = Parameter[tuple[int, ...]](Kind.LITERAL)
    groups = Parameter[int](Kind.LITERAL)

    def verify_types(self) -> None:
        ranks = {type_of(value).rank for value in (self.input, self.weight, self.result)}
        require(len(ranks) == 1 and min(ranks) > 2, self, "the ranks must be equal, and 3 or more")
        if self.bias is not None:
            require_shape(self, self.bias, [self.result.type.shape[1]])
