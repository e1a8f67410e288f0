"""Shares a fused kernel's time among the model's lines, by the work that each has put into it.

It is an estimate. Each op of the formula counts its float operations, and each load outside a
product counts one. A product that stands for several, as after merge-linears, is shared by their
sizes. So a BatchNorm that was folded away gets nothing, and neither does a view.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from ...dialects import aten, kernel
from ...dialects.index import Expr, Var
from ...dialects.source import Source, sources_in
from .work import flops_of, runs

_IMPORTED_PRODUCTS = aten.AddmmOp | aten.MmOp | aten.BmmOp | aten.LinearOp | aten.ConvolutionOp
_PRODUCTS = kernel.ContractOp | kernel.DotOp


class Attribution:
    def __init__(self, imported: ModuleOp, sizes: Mapping[Var, int]) -> None:
        """`imported` is the first stage, and `sizes` has a typical value for any dynamic size."""
        self._sizes = sizes
        self._product_sizes = {
            Source.of(op): op.result.type.elements.evaluate(sizes)
            for op in imported.walk()
            if isinstance(op, _IMPORTED_PRODUCTS)
        }

    def shares(self, op: kernel.KernelOp) -> dict[Source, float]:
        """The sources that cost anything, the largest first, with shares that add up to 1."""
        work = Counter[Source]()
        for inner in op.walk():
            if amount := _work_of(inner).evaluate(self._sizes):
                for source, part in self._parts(inner):
                    work[source] += amount * part  # pyright: ignore[reportArgumentType]
        total = work.total()
        return {x: amount / total for x, amount in work.most_common()} or {Source.of(op): 1.0}

    def _parts(self, op: Operation) -> Iterator[tuple[Source, float]]:
        sizes = {x: n for x in sources_in(op.location) if (n := self._product_sizes.get(x))}
        for source, size in sizes.items():
            yield source, size / sum(sizes.values())
        if not sizes:
            yield Source.of(op), 1


def _work_of(op: Operation) -> Expr:
    outer = op.parent_op()
    if isinstance(op, kernel.LoadOp) and not isinstance(outer, _PRODUCTS | kernel.AttentionOp):
        return runs(op.result)
    return flops_of(op)
