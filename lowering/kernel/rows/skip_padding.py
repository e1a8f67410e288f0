"""skip-padding: products, norms and attention run on the tokens that can reach an output alone.

    h = map (b, s, f) { contract ... x[b, s, k] }  ...  sum (s) { h[b, s, f] * mask[b, s] }
        ->  graph.size ?tokens = the number of needed tokens
            h = map (r < ?tokens, f) { contract ... x[r, k] }  ...  h[row of (b, s), f]

demand.py finds the tensors of which only some tokens count, tokens.py builds the kernels that tell
which those are in a call, and packing.py rewrites the others.
"""

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ....dialects.graph import FuncOp
from ....dialects.index import at_most
from ....dialects.kernel import MapOp
from ....dialects.source import inherit
from ....dialects.tensor import type_of
from ...compilation import Compilation
from ...rewriting import erase_dead_ops
from ..slicing import builder_before, hoist
from .demand import Demand
from .layouts import Batch
from .masks import Early
from .packing import Packer, can_pack
from .tokens import Rows


class SkipPadding(ModulePass):
    name = "skip-padding"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        function, compilation = FuncOp.of(op), Compilation.of(ctx)
        for batch in _batches(function):
            demand = Demand(function, batch, Early(function))
            sparse = [
                x for x in function.block.ops if isinstance(x, MapOp) and x.result in demand.sparse
            ]
            chosen = [kernel for kernel in sparse if can_pack(kernel, demand)]
            if not demand.depends_on_inputs or not any(kernel.product for kernel in chosen):
                continue
            for kernel in (x for x in sparse if x.product):
                message = "computed for the needed tokens alone"
                if kernel not in chosen:
                    message = "its second factor is not the same for all tokens, or is not packed"
                compilation.remark(self.name, kernel, kernel in chosen, message)
            hoist(demand.masks, first := sparse[0])
            rows = Rows.of(builder_before(first), demand)
            for built in function.block.ops:
                inherit(built, first.location)
            Packer(demand, rows).rewrite(function, chosen)
            erase_dead_ops(op)


def _batches(function: FuncOp) -> list[Batch]:
    """The first two sizes of each input, which may be those of a padded batch. Masks come first."""
    types = sorted(map(type_of, function.block.args), key=lambda x: (x.rank, x.dtype.is_float))
    found = dict.fromkeys(Batch(*x.shape[:2]) for x in types if x.rank >= 2)
    return [x for x in found if x.length != 1 and at_most(1, x.tokens)]
