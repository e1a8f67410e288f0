"""Finds the runs of a product's left factor: its elements along the last summed axis."""

from collections.abc import Callable, Sequence

from xdsl.ir import SSAValue

from .....dialects.index import Expr, Shape, flatten, product
from .....dialects.kernel import ContractOp, DotOp
from ....kernel.axes import Axes, Point
from ...builder import Lanes, LoopBuilder
from ..body import KernelScope


def has_runs(contract: ContractOp | DotOp) -> bool:
    """Whether each run is contiguous, and lies either in the tensor or in its padding."""
    axes, lhs = Axes(), contract.lhs
    index, k = lhs.index(axes), axes[contract.axes[-1]]
    is_cut = any(index[n].depends_on(k) for n in lhs.unproved(index))
    return axes.offset(lhs).stride(k) == 1 and not is_cut


class LeftFactor:
    """Reads runs. One in the padding is read from zeros, so that the inner loop has no test."""

    def __init__(
        self, f: KernelScope, contract: ContractOp | DotOp, left: SSAValue, longest: int, lanes: int
    ) -> None:
        self.f, self.lhs, self.left, self.k = f, contract.lhs, left, contract.axes[-1]
        needs_zeros = self.lhs.unproved(self.lhs.index(Axes())) and has_runs(contract)
        self.zeros = f.b.zeros(left, longest, lanes) if needs_zeros else None

    def find(self, index: Shape, shape: Shape) -> tuple[SSAValue, Expr]:
        """The buffer and the offset of the run that starts at `index`."""
        b, unproved = self.f.b, self.lhs.unproved(index)
        if self.zeros is None or not unproved:
            return self.left, flatten(index, shape)
        inside = b.is_inside(index, shape, unproved)
        buffer = b.select(inside, self.left, self.zeros)
        return buffer, b.bind(b.select(inside, b.index(flatten(index, shape)), 0), product(shape))

    def reader(self, point: Point) -> Callable[[Lanes | Expr], SSAValue]:
        """A function that loads a vector of the run at `point`, or one element of it."""
        f, lhs = self.f, self.lhs
        index = lhs.index(f.at(point | {self.k: Expr()}).point)
        found = None if self.zeros is None else self.find(index, lhs.source_type.shape)

        def read(at: Lanes | Expr) -> SSAValue:
            k, lanes = (at.position, at) if isinstance(at, Lanes) else (at, None)
            if found is None:
                return f.at(point | {self.k: k}, lanes)[lhs.result]
            return f.b.load(found[0], found[1] + k, lanes)

        return read


def fold_vectors(
    b: LoopBuilder,
    count: int,
    width: int,
    initial: Sequence[SSAValue],
    step: Callable[[Lanes, Sequence[SSAValue]], Sequence[SSAValue]],
) -> Sequence[SSAValue]:
    """A loop over the vectors of a run, and then its masked rest, that carries values."""
    whole, rest = divmod(count, width)
    carried = b.fold(whole, initial, lambda n, x: step(b.lanes(n * width, width, width), x))
    return step(b.lanes(whole * width, width, rest), carried) if rest else carried
