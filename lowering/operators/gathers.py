"""Operators that read at positions held in another tensor. Each checks those positions first."""

from collections.abc import Sequence

from xdsl.dialects.builtin import NameLoc
from xdsl.ir import BlockArgument

from ...dialects.aten_call import AtenOp
from ...dialects.index import Expr, Index
from ...dialects.kernel import MapOp
from ...dialects.tensor import DType, type_of
from ..kernel_builder import KernelBuilder, Tensor
from ..scalar import Scalar
from .table import lowers
from .views import replaced


def _check(b: KernelBuilder, indices: Tensor, lowest: Index, limit: Expr) -> None:
    origin = indices.value
    while isinstance(origin.owner, MapOp) and len(sources := origin.owner.inputs()) == 1:
        origin = sources[0]
    subject = "an index"
    if isinstance(origin, BlockArgument) and isinstance(origin.location, NameLoc):
        subject += f" from {origin.location.desc.data}"
    b.check(indices, lowest, limit, subject)


@lowers("embedding")
def embedding(
    b: KernelBuilder,
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    rows = weight.shape[0]
    _check(b, indices, 0, rows)
    return b.define(lambda *i: weight[b.position(indices[i[:-1]], rows), i[-1]])


def _of_a_scalar(op: AtenOp) -> str | None:
    return None if all(type_of(tensor).rank for tensor in op.inputs) else "a 0-d tensor"


@lowers("index_select", refusal=_of_a_scalar)
def index_select(b: KernelBuilder, input: Tensor, dim: int, index: Tensor) -> Tensor:
    extent = input.shape[dim]
    _check(b, index, 0, extent)
    return b.define(lambda *i: input[replaced(i, dim, b.position(index[i[dim]], extent))])


@lowers("gather", refusal=_of_a_scalar)
def gather(
    b: KernelBuilder, input: Tensor, dim: int, index: Tensor, sparse_grad: bool = False
) -> Tensor:
    extent = input.shape[dim]
    _check(b, index, 0, extent)
    return b.define(lambda *i: input[replaced(i, dim, b.position(index[i], extent))])


def _by_mask(op: AtenOp) -> str | None:
    masked = any(type_of(tensor).dtype.is_unsigned for tensor in op.inputs[1:])
    return "a boolean mask" if masked else None


@lowers("index", refusal=_by_mask)
def advanced_index(b: KernelBuilder, input: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    indexed = {axis: tensor for axis, tensor in enumerate(indices) if tensor is not None}
    for axis, tensor in indexed.items():
        _check(b, tensor, -input.shape[axis], input.shape[axis])

    # The indices broadcast together. Their axes stand in place if adjacent, and otherwise first.
    adjacent = max(indexed) - min(indexed) + 1 == len(indexed)
    first = min(indexed) if adjacent else 0
    last = first + max(tensor.rank for tensor in indexed.values())

    def element(*i: Expr) -> Scalar:
        def position(axis: int) -> Expr:
            value, extent = indexed[axis].broadcast(*i[first:last]).to(DType.i64), input.shape[axis]
            from_end = value + b.scalar(extent, DType.i64)
            return b.position((value < 0).select(from_end, value), extent)

        others = iter(i[:first] + i[last:])
        return input[[position(n) if n in indexed else next(others) for n in range(input.rank)]]

    return b.define(element)
