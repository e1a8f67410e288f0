"""Level 1: PyTorch's operators, one op for each node that torch.export gives.

The ops that rewrites match or create are classes here. All others are made by `declare`, from the
signature of their lowering, so that adding an operator touches one file.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from xdsl.ir import Dialect, SSAValue
from xdsl.irdl import irdl_op_definition
from xdsl.utils.exceptions import VerifyException

from .aten_call import ArgumentsAttr, AtenOp, Kind, Number, Parameter
from .index import Expr, Index, Shape
from .syntax import format_shape
from .tensor import shape_of, type_of

OpType = TypeVar("OpType", bound=type[AtenOp])
OPERATORS: dict[str, type[AtenOp]] = {}


def operator(op_type: OpType) -> OpType:
    irdl_op_definition(op_type)
    OPERATORS[op_type.name] = op_type
    return op_type


def declare(
    name: str, parameters: Mapping[str, Parameter[Any]], base: type[AtenOp]
) -> type[AtenOp]:
    namespace = {"name": f"aten.{name}", **parameters}
    return operator(type(name, (base,), namespace))  # pyright: ignore[reportArgumentType, reportReturnType]


def dialect() -> Dialect:
    return Dialect("aten", list(OPERATORS.values()), [ArgumentsAttr])


def _tensor() -> Parameter[SSAValue]:
    return Parameter(Kind.TENSOR)


def _optional_tensor() -> Parameter[SSAValue | None]:
    return Parameter(Kind.OPTIONAL_TENSOR, None)


def _require(condition: bool, op: AtenOp, what: str) -> None:
    if not condition:
        raise VerifyException(f"{op.name}: {what}")


def _differ(a: Index, b: Index) -> bool:
    """Whether two extents can never agree. Symbolic ones may, by a `graph.require`."""
    return bool(Expr.of(a - b).constant)


def _require_shape(op: AtenOp, value: SSAValue, expected: Sequence[Index]) -> None:
    shape = shape_of(value)
    fits = len(shape) == len(expected) and not any(map(_differ, shape, expected))
    wanted = format_shape([Expr.of(extent) for extent in expected])
    _require(fits, op, f"expected the shape {wanted}, found {format_shape(shape)}")


def _require_broadcast(op: AtenOp, value: SSAValue, target: Shape) -> None:
    shape = shape_of(value)
    pairs = zip(reversed(shape), reversed(target), strict=False)
    fits = len(shape) <= len(target) and not any(a != 1 and _differ(a, b) for a, b in pairs)
    _require(fits, op, f"{format_shape(shape)} does not broadcast to {format_shape(target)}")


def _require_axes(op: AtenOp, value: SSAValue, axes: Sequence[int]) -> None:
    rank = max(type_of(value).rank, 1)  # PyTorch lets a 0-d tensor have the axes 0 and -1
    _require(all(-rank <= axis < rank for axis in axes), op, f"no such axis at rank {rank}")


def _require_product(op: AtenOp, lhs: SSAValue, rhs: SSAValue, rank: int) -> None:
    ranks = {type_of(value).rank for value in (lhs, rhs, op.result)}
    _require(ranks == {rank}, op, f"operands and result must have rank {rank}")
    *batch, rows, depth = shape_of(lhs)
    columns = shape_of(rhs)[-1]
    _require_shape(op, rhs, [*batch, depth, columns])
    _require_shape(op, op.result, [*batch, rows, columns])


def reduced_axes(rank: int, dim: int | Sequence[int] | None) -> tuple[int, ...]:
    """The axes that a reduction's `dim` names. No axes means all of them."""
    dims = [dim] if isinstance(dim, int) else dim or range(rank)
    return tuple(sorted(axis % rank for axis in dims)) if rank else ()


def reduced_shape(shape: Shape, axes: Sequence[int], keepdim: bool) -> Shape:
    kept = [(n, extent) for n, extent in enumerate(shape) if keepdim or n not in axes]
    return tuple(Expr.of(1) if n in axes else extent for n, extent in kept)


# Element-wise operators


class PointwiseOp(AtenOp):
    def verify_types(self) -> None:
        for tensor in self.inputs:
            _require_broadcast(self, tensor, self.result.type.shape)


class UnaryOp(PointwiseOp):
    input = _tensor()


class BinaryOp(PointwiseOp):
    input = Parameter[SSAValue | Number](Kind.OPERAND)
    other = Parameter[SSAValue | Number](Kind.OPERAND)


@operator
class SubOp(BinaryOp):
    name = "aten.sub"
    alpha = Parameter[Number](Kind.LITERAL, 1)


@operator
class MulOp(BinaryOp):
    name = "aten.mul"


@operator
class ExpOp(UnaryOp):
    name = "aten.exp"


@operator
class LogOp(UnaryOp):
    name = "aten.log"


@operator
class ReciprocalOp(UnaryOp):
    name = "aten.reciprocal"


# Views and copies


class IdentityOp(AtenOp):
    input = _tensor()

    def verify_types(self) -> None:
        _require_shape(self, self.result, shape_of(self.input))


@operator
class AliasOp(IdentityOp):
    name = "aten.alias"


@operator
class CloneOp(IdentityOp):
    name = "aten.clone"


@operator
class ViewOp(AtenOp):
    name = "aten.view"
    input = _tensor()
    size = Parameter[tuple[Index, ...]](Kind.LITERAL)

    def verify_types(self) -> None:
        before, after = type_of(self.input).elements, self.result.type.elements
        _require(not _differ(before, after), self, f"{before} elements cannot become {after}")


@operator
class ExpandOp(AtenOp):
    name = "aten.expand"
    input = _tensor()
    size = Parameter[tuple[Index, ...]](Kind.LITERAL)

    def verify_types(self) -> None:
        _require_broadcast(self, self.input, self.result.type.shape)


@operator
class PermuteOp(AtenOp):
    name = "aten.permute"
    input = _tensor()
    dims = Parameter[tuple[int, ...]](Kind.LITERAL)

    @property
    def order(self) -> tuple[int, ...]:
        return tuple(axis % len(self.dims) for axis in self.dims)

    def verify_types(self) -> None:
        shape = shape_of(self.input)
        _require(sorted(self.order) == list(range(len(shape))), self, "dims is no permutation")
        _require_shape(self, self.result, [shape[axis] for axis in self.order])


# Products


@operator
class MmOp(AtenOp):
    name = "aten.mm"
    input = _tensor()
    mat2 = _tensor()

    def verify_types(self) -> None:
        _require_product(self, self.input, self.mat2, rank=2)


@operator
class BmmOp(AtenOp):
    name = "aten.bmm"
    input = _tensor()
    mat2 = _tensor()

    def verify_types(self) -> None:
        _require_product(self, self.input, self.mat2, rank=3)


@operator
class AddmmOp(AtenOp):
    """beta * input + alpha * (mat1 @ mat2)"""

    name = "aten.addmm"
    input = _tensor()
    mat1 = _tensor()
    mat2 = _tensor()
    beta = Parameter[Number](Kind.LITERAL, 1)
    alpha = Parameter[Number](Kind.LITERAL, 1)

    def verify_types(self) -> None:
        _require_product(self, self.mat1, self.mat2, rank=2)
        _require_broadcast(self, self.input, self.result.type.shape)


@operator
class LinearOp(AtenOp):
    """input @ weight.T + bias, over the last axis."""

    name = "aten.linear"
    input = _tensor()
    weight = _tensor()
    bias = _optional_tensor()

    def verify_types(self) -> None:
        _require(type_of(self.weight).rank == 2, self, "the weight must have rank 2")
        features, depth = shape_of(self.weight)
        rows = shape_of(self.input)[:-1]
        _require_shape(self, self.input, [*rows, depth])
        _require_shape(self, self.result, [*rows, features])
        if self.bias is not None:
            _require_shape(self, self.bias, [features])


# Reductions and normalisations


class ReductionOp(AtenOp):
    input = _tensor()
    dim = Parameter[int | tuple[int, ...] | None](Kind.LITERAL, None)
    keepdim = Parameter[bool](Kind.LITERAL, False)

    def verify_types(self) -> None:
        shape = shape_of(self.input)
        _require_axes(self, self.input, [self.dim] if isinstance(self.dim, int) else self.dim or ())
        axes = reduced_axes(len(shape), self.dim)
        _require_shape(self, self.result, reduced_shape(shape, axes, self.keepdim))


@operator
class SumOp(ReductionOp):
    name = "aten.sum"


@operator
class AmaxOp(ReductionOp):
    name = "aten.amax"


class AnySoftmaxOp(AtenOp):
    input = _tensor()
    dim = Parameter[int](Kind.LITERAL)

    def verify_types(self) -> None:
        _require_axes(self, self.input, [self.dim])
        _require_shape(self, self.result, shape_of(self.input))


@operator
class SoftmaxOp(AnySoftmaxOp):
    name = "aten._softmax"


@operator
class LogSoftmaxOp(AnySoftmaxOp):
    name = "aten._log_softmax"


@operator
class BatchNormOp(AtenOp):
    """BatchNorm in eval mode, over axis 1. Its second and third results are empty."""

    name = "aten._native_batch_norm_legit_no_training"
    input = _tensor()
    weight = Parameter[SSAValue | None](Kind.OPTIONAL_TENSOR)
    bias = Parameter[SSAValue | None](Kind.OPTIONAL_TENSOR)
    running_mean = _tensor()
    running_var = _tensor()
    momentum = Parameter[float](Kind.LITERAL)
    eps = Parameter[float](Kind.LITERAL)

    def verify_types(self) -> None:
        shape = shape_of(self.input)
        _require(len(shape) >= 2, self, "the input needs a channel axis")
        _require(len(self.outputs) == 3, self, "expected three results")
        _require_shape(self, self.result, shape)
        for per_channel in self.inputs[1:]:
            _require_shape(self, per_channel, [shape[1]])
