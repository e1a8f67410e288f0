"""Operators that read or write at positions held in another tensor. Each checks those first."""

from collections.abc import Sequence

from xdsl.dialects.builtin import NameLoc
from xdsl.ir import BlockArgument, SSAValue

from ...dialects.aten.call import AtenOp, Number
from ...dialects.index import Expr, Index, Shape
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


@lowers("scatter", refusal=_of_a_scalar)
def scatter(
    b: KernelBuilder,
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | None = None,
    value: Number = 0,
) -> Tensor:
    return _scatter(input, dim, index, value if src is None else src, accumulate=False)


@lowers("scatter_add", refusal=_of_a_scalar)
def scatter_add(b: KernelBuilder, input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return _scatter(input, dim, index, src, accumulate=True)


def _scatter(
    input: Tensor, dim: int, index: Tensor, source: Tensor | Number, accumulate: bool
) -> Tensor:
    b, extent = input.builder, input.shape[dim]
    _check(b, index, 0, extent)

    def update(*i: Expr) -> tuple[list[Index], Scalar]:
        return replaced(i, dim, b.position(index[i], extent)), b.operand(source, i, input.dtype)

    return b.scatter(input, index.shape, update, accumulate)


class _AdvancedIndex:
    """`input[indices]`. The indices broadcast. Adjacent ones stand in place, and others first."""

    def __init__(self, input: Tensor, indices: Sequence[Tensor | None]) -> None:
        self.input = input
        self.indexed = {axis: tensor for axis, tensor in enumerate(indices) if tensor is not None}
        for axis, tensor in self.indexed.items():
            _check(input.builder, tensor, -input.shape[axis], input.shape[axis])
        adjacent = max(self.indexed) - min(self.indexed) + 1 == len(self.indexed)
        self.first = min(self.indexed) if adjacent else 0
        self.rank = max(tensor.rank for tensor in self.indexed.values())

    @property
    def shape(self) -> Shape:
        def broadcast(axis: int) -> Expr:
            extents = (t.shape[axis] for t in self.indexed.values() if t.rank >= -axis)
            return next((extent for extent in extents if extent != 1), Expr.of(1))

        others = [extent for n, extent in enumerate(self.input.shape) if n not in self.indexed]
        return *others[: self.first], *map(broadcast, range(-self.rank, 0)), *others[self.first :]

    def at(self, *i: Expr) -> list[Expr]:
        """The index into `input`."""
        b, last = self.input.builder, self.first + self.rank

        def position(axis: int) -> Expr:
            extent = self.input.shape[axis]
            value = self.indexed[axis].broadcast(*i[self.first : last]).to(DType.i64)
            from_end = value + b.scalar(extent, DType.i64)
            return b.position((value < 0).select(from_end, value), extent)

        others = iter(i[: self.first] + i[last:])
        return [position(n) if n in self.indexed else next(others) for n in range(self.input.rank)]


def _is_mask(index: SSAValue | None) -> bool:
    return index is not None and type_of(index).dtype.is_unsigned


def _by_mask(op: AtenOp) -> str | None:
    return "a boolean mask" if any(map(_is_mask, op.arguments["indices"])) else None


@lowers("index", refusal=_by_mask)
def advanced_index(b: KernelBuilder, input: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    picked = _AdvancedIndex(input, indices)
    return b.define(lambda *i: input[picked.at(*i)])


def _counts_a_mask(op: AtenOp) -> str | None:
    """A mask only selects, as long as every element that it selects gets the same values."""
    given = {n: index for n, index in enumerate(op.arguments["indices"]) if index is not None}
    if not any(map(_is_mask, given.values())):
        return None
    if len(given) > 1:
        return "a boolean mask beside other indices"
    ((axis, mask),), values = given.items(), type_of(op.arguments["values"])
    after = op.result.type.rank - axis - type_of(mask).rank
    is_shared = all(extent == 1 for extent in values.shape[: max(values.rank - after, 0)])
    return None if is_shared else "a boolean mask and a value for each element that it selects"


@lowers("index_put", refusal=_counts_a_mask)
def index_put(
    b: KernelBuilder,
    input: Tensor,
    indices: Sequence[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
) -> Tensor:
    axis, mask = next((n, index) for n, index in enumerate(indices) if index is not None)
    if not _is_mask(mask.value):
        picked = _AdvancedIndex(input, indices)
        return b.scatter(
            input, picked.shape, lambda *i: (picked.at(*i), values.broadcast(*i)), accumulate
        )

    def element(*i: Expr) -> Scalar:
        value = values.broadcast(*[0] * values.rank, *i).to(input.dtype)
        selected = mask[i[axis : axis + mask.rank]]
        return selected.select(input[i] + value if accumulate else value, input[i])

    return b.define(element)
