"""The schedule for attention with one query: its parameters. decode_loops.py emits the loops."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from xdsl.ir import BlockArgument

from .....dialects.index import Expr, axis, minimum, unequal
from .....dialects.kernel import AttentionOp, TensorOp
from ....kernel.axes import Axes, ProductAxes, unflatten
from ....target.cpu import Target
from ...tasks import Tasks
from ..errors import require
from ..function import KernelFunction
from .bf16_loops import Bf16DecodeLoops
from .blockwise import Attention
from .blockwise_loops import attention_of
from .decode_loops import DecodeLoops, Split

MOST_SHARING = 8
# Fewer tasks would leave threads idle. More would leave more parts to join.
ENOUGH_TASKS = 32


@dataclass(frozen=True, kw_only=True)
class DecodeAttention(Attention):
    """The decode attention schedule. A call with several queries runs as `attention` does.

    It inherits the parameters for that.
    """

    name = "decode_attention"

    group: int = 1
    """The number of neighbouring heads that are computed together."""
    parts: int = 1
    """The most parts that the keys are split into. It does not depend on the threads."""

    @classmethod
    def applies_to(cls, kernel: TensorOp) -> bool:
        """Whether the features of the queries, the keys and the values are contiguous."""
        if not isinstance(attention := kernel.product, AttentionOp):
            return False
        roles, axes, similarity = ProductAxes.of(kernel), Axes(), attention.similarity
        k, feature = axes[similarity.axes[0]], axis("feature", roles.extents[2])
        strides = [axes.offset(load).stride(k) for load in (similarity.lhs, similarity.rhs)]
        axes.update(unflatten(feature, roles.columns))
        return [*strides, axes.offset(attention.rhs).stride(feature)] == [1, 1, 1]

    @classmethod
    def select(cls, kernel: TensorOp, target: Target, width: int | None) -> tuple[Self, str] | None:
        if not is_decoding(kernel):
            return None
        heads, queries, _ = ProductAxes.of(kernel).extents
        chosen = super().select(kernel, target, width)
        assert chosen is not None
        group = next(filter(partial(_share_keys, kernel), range(MOST_SHARING, 1, -1)), 1)
        groups = heads // group
        fewest = int(groups.evaluate(dict.fromkeys(groups.variables, 1)))
        parts = 2 * math.ceil(ENOUGH_TASKS / 2 / max(fewest, 1))
        why = "it has one query" if queries == 1 else "it reads a cache, often with one query"
        why += f", and {group} heads share their keys" * (group > 1)
        return replace(chosen[0], group=group, parts=parts), why

    def check(self, kernel: TensorOp, target: Target) -> None:
        super().check(kernel, target)
        heads = ProductAxes.of(kernel).extents[0]
        fits = heads % self.group == 0 and self.group <= MOST_SHARING
        require(fits, f"group must divide the {heads} heads, and be at most {MOST_SHARING}")

    def tasks(self, kernel: TensorOp, target: Target) -> Tasks:
        """A single task, which starts the tasks of either the decode path or the blockwise one."""
        return Tasks((), 1)

    def parallelism(self, kernel: TensorOp, target: Target) -> Expr:
        split, queries = (
            Split.of(kernel, target, self.group, self.parts),
            ProductAxes.of(kernel).extents[1],
        )
        is_many = minimum(unequal(queries, 1) + 1, 1)
        one = minimum(split.groups, split.groups_at_once) * split.parts
        return is_many * super().tasks(kernel, target).chunks(self.grain) + (1 - is_many) * one

    def emit(self, f: KernelFunction) -> None:
        b, kernel, queries = f.b, f.tensor, ProductAxes.of(f.kernel).extents[1]
        with f.each_task():
            if queries != 1:
                tasks = super().tasks(kernel, f.target)
                blockwise = f.module.outline(kernel, f"{f.name}.blocks", tasks, super().emit)
                with b.when(b.compare("ne", b.index(queries), 1)):
                    blockwise.call(b, [*f.buffers.values(), f.output], self.grain)
            with b.when(b.compare("eq", b.index(queries), 1)):
                loops = Bf16DecodeLoops if attention_of(kernel).bf16 else DecodeLoops
                split = Split.of(kernel, f.target, self.group, self.parts)
                loops(f, split, self.microkernel).emit()


def is_decoding(kernel: TensorOp) -> bool:
    """Whether an attention has a single query, or dynamic queries that read a cache.

    Keys that come as an input of the function count as a cache too, such as an encoder's.
    """
    attention, queries = attention_of(kernel), ProductAxes.of(kernel).extents[1]
    is_cached = attention.cached or isinstance(attention.similarity.rhs.source, BlockArgument)
    return queries == 1 or (bool(is_cached) and queries.constant is None)


def _share_keys(kernel: TensorOp, count: int) -> bool:
    """Whether `count` neighbouring heads read the same keys. It only affects the order of work."""
    roles, axes, member = ProductAxes.of(kernel), Axes(), axis("member", count)
    if (heads := roles.extents[0]) % count != 0:
        return False
    axes.update(roles.at(axis("group", heads // count) * count + member))
    return not axes.offset(attention_of(kernel).similarity.rhs).depends_on(member)
