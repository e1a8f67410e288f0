"""Shape checks for the verifiers of `aten` ops."""

from collections.abc import Sequence

from xdsl.ir import SSAValue
from xdsl.utils.exceptions import VerifyException

from ..index import Expr, Index, Shape
from ..syntax import format_shape
from ..tensor import shape_of, type_of
from .call import AtenOp


def require(condition: bool, op: AtenOp, what: str) -> None:
    if not condition:
        raise VerifyException(f"{op.name}: {what}")


def differ(a: Index, b: Index) -> bool:
    """Whether two extents can never agree. Symbolic ones may, by a `graph.require`."""
    return bool(Expr.of(a - b).constant)


def require_shape(op: AtenOp, value: SSAValue, expected: Sequence[Index]) -> None:
    shape = shape_of(value)
    fits = len(shape) == len(expected) and not any(map(differ, shape, expected))
    wanted = format_shape([Expr.of(extent) for extent in expected])
    require(fits, op, f"expected the shape {wanted}, found {format_shape(shape)}")


def require_broadcast(op: AtenOp, value: SSAValue, target: Shape) -> None:
    shape = shape_of(value)
    pairs = zip(reversed(shape), reversed(target), strict=False)
    fits = len(shape) <= len(target) and not any(a != 1 and differ(a, b) for a, b in pairs)
    require(fits, op, f"{format_shape(shape)} does not broadcast to {format_shape(target)}")


def require_axes(op: AtenOp, value: SSAValue, axes: Sequence[int]) -> None:
    rank = max(type_of(value).rank, 1)  # PyTorch lets a 0-d tensor have the axes 0 and -1
    require(all(-rank <= axis < rank for axis in axes), op, f"no such axis at rank {rank}")
