"""Operators that read at positions held in another tensor. Each checks those first."""

from collections.abc import Callable, Sequence

from xdsl.dialects.builtin import NameLoc
from xdsl.ir import BlockArgument

from ....dialects.index import Expr, Index, Shape, equal, product
from ....dialects.kernel import MapOp
from ....dialects.tensor import DType
from ..builder import KernelBuilder, Tensor
from .masks import coordinates
from .table import lowers
from .views import at_least_1d, replaced, reshape


def check_indices(b: KernelBuilder, indices: Tensor, lowest: Index, limit: Expr) -> None:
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
    check_indices(b, indices, 0, rows)
    return b.define(lambda *i: weight[b.position(indices[i[:-1]], rows), i[-1]])


@lowers("index_select")
def index_select(b: KernelBuilder, input: Tensor, dim: int, index: Tensor) -> Tensor:
    input, index = at_least_1d(input), at_least_1d(index)
    extent, shape = input.shape[dim], replaced(input.shape, dim, index.shape[0])
    check_indices(b, index, 0, extent)
    picked = b.map(shape, lambda *i: input[replaced(i, dim, b.position(index[i[dim]], extent))])
    return reshape(b, picked)


@lowers("gather")
def gather(
    b: KernelBuilder, input: Tensor, dim: int, index: Tensor, sparse_grad: bool = False
) -> Tensor:
    if b.result.elements == 0:  # then the index may have any rank
        return b.fill(b.result.shape, 0, b.result.dtype)
    input, index = at_least_1d(input), at_least_1d(index)
    at = index_along(input, dim, index)
    return reshape(b, b.map(index.shape, lambda *i: input[at(*i)]))


def index_along(input: Tensor, dim: int, index: Tensor) -> Callable[..., Sequence[Index]]:
    """Check `index`, and return the map from a point to its index in `input`, as in `gather`."""
    b, extent = input.builder, input.shape[dim]
    check_indices(b, index, 0, extent)
    for axis, (needed, present) in enumerate(zip(index.shape, input.shape, strict=True)):
        if axis != dim % input.rank:
            b.require(present - needed, f"an index of length {needed} to fit within {present}")
    return lambda *i: replaced(i, dim, b.position(index[i], extent))


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype.is_unsigned


class AdvancedIndex:
    """Advanced indexing, `input[indices]`.

    The indices broadcast. Their axes stay in place if they are adjacent, and otherwise come first.
    A mask stands for the coordinates of its true elements, on as many axes as it has.
    """

    def __init__(self, input: Tensor, indices: Sequence[Tensor | None]) -> None:
        self.input, b = input, input.builder
        self.indexed: dict[int, Tensor] = {}
        axis = 0
        for index in indices:
            if index is not None and is_mask(index):
                require_fit(b, index.shape, input.shape[axis : axis + index.rank])
                self.indexed |= dict(enumerate(coordinates(index), axis))
                axis += index.rank - 1
            elif index is not None:
                self.indexed[axis] = index
            axis += 1
        adjacent = max(self.indexed) - min(self.indexed) + 1 == len(self.indexed)
        self.first = min(self.indexed) if adjacent else 0
        self.rank = max(tensor.rank for tensor in self.indexed.values())
        for axis, tensor in self.indexed.items():
            require_fit(b, tensor.shape, self.shape[self.first : self.first + self.rank])
            if product(self.shape) != 0:
                check_indices(b, tensor, -input.shape[axis], input.shape[axis])

    @property
    def shape(self) -> Shape:
        def broadcast(axis: int) -> Expr:
            extents = (t.shape[axis] for t in self.indexed.values() if t.rank >= -axis)
            return next((extent for extent in extents if extent != 1), Expr.of(1))

        others = [extent for n, extent in enumerate(self.input.shape) if n not in self.indexed]
        return *others[: self.first], *map(broadcast, range(-self.rank, 0)), *others[self.first :]

    def at(self, *i: Expr) -> list[Expr]:
        """The index into `input` of the result's element `i`."""
        b, last = self.input.builder, self.first + self.rank

        def position(axis: int) -> Expr:
            extent = self.input.shape[axis]
            value = self.indexed[axis].broadcast(*i[self.first : last]).to(DType.i64)
            from_end = value + b.integer(extent)
            return b.position((value < 0).select(from_end, value), extent)

        others = iter(i[: self.first] + i[last:])
        return [position(n) if n in self.indexed else next(others) for n in range(self.input.rank)]


def require_fit(b: KernelBuilder, shape: Shape, target: Shape) -> None:
    """Require that `shape` broadcasts to `target`. Export cannot check a mask's true count."""
    for extent, wanted in zip(reversed(shape), reversed(target), strict=False):
        if extent != 1:
            b.require(equal(extent, wanted), f"the sizes {extent} and {wanted} to agree")


@lowers("index")
def advanced_index(b: KernelBuilder, input: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    picked = AdvancedIndex(input, indices)
    require_fit(b, picked.shape, b.result.shape)
    return b.define(lambda *i: input[picked.at(*i)])
