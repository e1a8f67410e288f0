"""The base of rewrite patterns, and of the passes that apply them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, PatternRewriteWalker, RewritePattern
from xdsl.transforms.dead_code_elimination import is_trivially_dead

from ..dialects.graph import FuncOp, StoredOp, ops_in
from ..dialects.kernel import kernel_of
from ..dialects.source import Source, inherit
from .compilation import Compilation, Weights


class Rewrite(RewritePattern):
    """A pattern on the ops of the graph. Ops that it inserts inherit the matched op's source."""

    CONSUMERS_FIRST: ClassVar[bool] = False

    def __init__(self, compilation: Compilation, stage: str) -> None:
        self.compilation = compilation
        self.weights = compilation.weights
        self.stage = stage

    def report(self, op: Operation, message: str) -> None:
        self.compilation.remark(self.stage, op, True, message)

    def decline(self, op: Operation, reason: str) -> None:
        self.compilation.remark(self.stage, op, False, reason)


@dataclass
class _InheritSource(RewritePattern):
    rewrite: Rewrite
    matched: Operation | None = None

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        self.matched = op
        self.rewrite.match_and_rewrite(op, rewriter)

    def on_insertion(self, op: Operation) -> None:
        if self.matched is not None:
            inherit(op, self.matched.location)


class RewritePass(ModulePass):
    """Walks the graph once for each of its rewrites, in order."""

    REWRITES: ClassVar[Sequence[type[Rewrite]]]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for rewrite in self.REWRITES:
            walk(rewrite(Compilation.of(ctx), self.name), op)
            erase_dead_ops(op)
        forget_unused_weights(op, Compilation.of(ctx).weights)


class KernelPass(RewritePass):
    """A user's pass on the `kernel` level. By default it runs when fusion is done."""

    after: ClassVar[str] = "fold-padding"


def other_users(values: Iterable[SSAValue], *expected: Operation) -> str:
    """Names the users of `values` for a remark, without `expected` and the ops that make them."""
    values = list(values)
    known = {*expected, *(value.owner for value in values)}
    users = (kernel_of(use.operation) or use.operation for value in values for use in value.uses)
    sources = ((op.name, Source.of(op)) for op in users if op not in known)
    names = (f"{name} at {source}" if source.line else name for name, source in sources)
    return " and ".join(sorted(set(names)))


def walk(rewrite: Rewrite, module: ModuleOp) -> None:
    pattern = _InheritSource(rewrite)
    walker = PatternRewriteWalker(
        pattern, apply_recursively=False, walk_reverse=rewrite.CONSUMERS_FIRST
    )
    walker.listener.operation_insertion_handler.append(pattern.on_insertion)
    walker.rewrite_module(module)


def erase_dead_ops(module: ModuleOp) -> None:
    """Erases dead ops in one walk from the end. Rewrites count users, so none may linger."""
    for op in list(FuncOp.of(module).walk(reverse=True, region_first=True)):
        if op.results and op.parent is not None and is_trivially_dead(op):
            op.parent.erase_op(op)


def forget_unused_weights(module: ModuleOp, weights: Weights) -> None:
    used = {op.key.data for op in ops_in(FuncOp.of(module).block) if isinstance(op, StoredOp)}
    for key in weights.keys() - used:
        del weights[key]
