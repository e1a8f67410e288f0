"""remove-aliases: an op that returns its input unchanged goes away.

    %y = aten.clone %x
    %z = aten.relu %y      ->  %z = aten.relu %x

No op writes to a tensor, and plan-memory gives every output memory of its own. So nobody can tell
a copy from its original.
"""

from xdsl.pattern_rewriter import PatternRewriter, op_type_rewrite_pattern

from ...dialects.aten import ExpandOp, IdentityOp, ViewOp
from ...lowering.rewriting import Rewrite, RewritePass


class ForwardInput(Rewrite):
    """alias(x), clone(x), and a view or expand to x's own shape  ->  x"""

    @op_type_rewrite_pattern
    def match_and_rewrite(
        self, op: IdentityOp | ViewOp | ExpandOp, rewriter: PatternRewriter
    ) -> None:
        if op.result.type == op.input.type:
            self.report(op, f"removed {op.name}")
            rewriter.replace(op, [], [op.input])


class RemoveAliases(RewritePass):
    name = "remove-aliases"
    REWRITES = (ForwardInput,)
