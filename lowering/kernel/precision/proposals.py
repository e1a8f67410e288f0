"""Proposals: a narrow product or lookup is first built beside the one that it may replace.

So any choice of them can be tried, while each weight is converted only once.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from ....dialects.graph import FuncOp, WeightOp
from ...rewriting import erase_dead_ops


@dataclass(frozen=True)
class Proposal:
    weight: str
    op: Operation
    narrow: SSAValue
    """The lower-precision value that can replace the result of `op`."""


def trial_copy(module: ModuleOp, chosen: Iterable[Proposal]) -> ModuleOp:
    copies: dict[SSAValue, SSAValue] = {}
    copy = module.clone(copies)
    for proposal in chosen:
        copies[proposal.op.results[0]].replace_all_uses_with(copies[proposal.narrow])
    erase_dead_ops(copy)
    return copy


def accept(module: ModuleOp, chosen: Sequence[Proposal]) -> None:
    """Applies the chosen proposals, and merges the ops that refer to the same weight.

    With one op for each weight, pack-operands sees all readers of one that is tied.
    """
    for proposal in chosen:
        Rewriter.replace_op(proposal.op, [], [proposal.narrow])
    erase_dead_ops(module)
    first: dict[str, WeightOp] = {}
    for weight in [x for x in FuncOp.of(module).block.ops if isinstance(x, WeightOp)]:
        if (earlier := first.setdefault(weight.key.data, weight)) is not weight:
            Rewriter.replace_op(weight, [], [earlier.result])
