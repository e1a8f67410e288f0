"""remove-aliases: an op that returns its input unchanged goes away, where nobody can tell.

    %y = aten.clone %x
    %z = aten.relu %y      ->  %z = aten.relu %x

A view shares its input's memory already. A copy does not, so the alias analysis has to show that
sharing would be seen by no write and by no caller.
"""

from itertools import islice

from xdsl.ir import Block, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern

from ...dialects import aliases, aten, graph
from ...dialects.graph import StoredOp
from ...lowering.rewriting import Rewrite, RewritePass
from ..analysis.views import RearrangingOp, any_index, sources

# Views that undo each other come in twos and threes. The limit keeps the index arithmetic small.
LONGEST_ROUND_TRIP = 4


class ForwardView(Rewrite):
    """alias(x), a view, slice or split that leaves x as it is, and views that cancel  ->  x"""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: aten.AliasingOp, rewriter: PatternRewriter) -> None:
        if isinstance(op, RearrangingOp | aten.ExpandOp):
            original = _start_of_round_trip(op.result)
        else:
            original = op.input if op.result_types == (op.input.type,) else None
        if original is not None:
            self.report(op, f"removed {op.name}")
            rewriter.replace(op, [], [original])


def _start_of_round_trip(view: SSAValue) -> SSAValue | None:
    at = any_index(view)
    for steps, (value, index) in enumerate(islice(sources(view, at), 1, LONGEST_ROUND_TRIP + 1)):
        if steps and isinstance(value.owner, aten.MmOp | aten.AddmmOp | aten.BmmOp):
            return None  # the views between two Linears are form-linear's
        if value.type == view.type and index == at:  # a square's transpose has its type too
            return value
        if not isinstance(value.owner, aten.AliasingOp):
            return None
    return None


class ForwardCopy(Rewrite):
    """clone(x), a cast to x's own dtype, and copy(y, x) for a y like x  ->  x"""

    @op_type_rewrite_pattern
    def match_and_rewrite(
        self, op: aten.CloneOp | aten.ToCopyOp | aten.CopyOp, rewriter: PatternRewriter
    ) -> None:
        original = op.src if isinstance(op, aten.CopyOp) else op.input
        if not isinstance(original, SSAValue) or op.result.type != original.type:
            return
        # The way back to the owner of `original` may be long, and matters only for the last ops.
        for write in aliases.overwrites(original) if aliases.last_readers(op.result) else ():
            if aliases.is_read_from(write, op.result):
                return self.decline(op, f"{op.name} keeps a value that a write replaces")
        if aliases.times_returned(op.result):
            owners = graph.owners(original)
            if any(isinstance(owner.owner, Block | StoredOp) for owner in owners):
                return self.decline(op, f"{op.name} keeps a result apart from an input or a weight")
            if aliases.times_returned(*owners):
                return self.decline(op, f"{op.name} keeps two results apart")
        self.report(op, f"removed {op.name}")
        rewriter.replace(op, [], [original])


class RemoveAliases(RewritePass):
    name = "remove-aliases"
    REWRITES = (ForwardView, ForwardCopy)
