"""remove-aliases: an op that returns its input unchanged goes away, where nobody can tell.

    %y = aten.clone %x
    %z = aten.relu %y      ->  %z = aten.relu %x

A view shares its input's memory already. A copy does not, so the alias analysis has to show that
sharing would be seen by no write and by no caller.
"""

from xdsl.ir import Block, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern

from ...dialects import aliases, aten
from ...dialects.graph import StoredOp
from ...lowering.rewriting import Rewrite, RewritePass
from ..analysis.views import any_index, index_in_input


class ForwardView(Rewrite):
    """alias(x), and a view, expand, permute, slice or split that leaves x as it is  ->  x"""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: aten.AliasingOp, rewriter: PatternRewriter) -> None:
        if op.result_types != (op.input.type,):
            return
        if isinstance(op, aten.PermuteOp):  # a square's transpose has the same type
            if index_in_input(op, any_index(op.result)) != any_index(op.input):
                return
        self.report(op, f"removed {op.name}")
        rewriter.replace(op, [], [op.input])


class ForwardCopy(Rewrite):
    """clone(x), a cast to x's own dtype, and copy(y, x) for a y like x  ->  x"""

    @op_type_rewrite_pattern
    def match_and_rewrite(
        self, op: aten.CloneOp | aten.ToCopyOp | aten.CopyOp, rewriter: PatternRewriter
    ) -> None:
        original = op.src if isinstance(op, aten.CopyOp) else op.input
        if not isinstance(original, SSAValue) or op.result.type != original.type:
            return
        for write in aliases.overwrites(original):
            if aliases.is_read_from(write, op.result):
                return self.decline(op, f"{op.name} keeps a value that a write replaces")
        if aliases.times_returned(op.result):
            owners = aliases.owners(original)
            if any(isinstance(owner.owner, Block | StoredOp) for owner in owners):
                return self.decline(op, f"{op.name} keeps a result apart from an input or a weight")
            if aliases.times_returned(*owners):
                return self.decline(op, f"{op.name} keeps two results apart")
        self.report(op, f"removed {op.name}")
        rewriter.replace(op, [], [original])


class RemoveAliases(RewritePass):
    name = "remove-aliases"
    REWRITES = (ForwardView, ForwardCopy)
