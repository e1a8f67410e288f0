"""Alias analysis: which ops read and write the memory of a tensor, through any of its views.

remove-aliases and plan-memory both decide by this analysis.
"""

from collections.abc import Iterator

from xdsl.ir import Operation, SSAValue

from .graph import ReturnOp, WriteOp
from .graph.views import owners, views
from .kernel import kernel_of


def readers(*values: SSAValue) -> Iterator[Operation]:
    """The ops of the graph that read `values` or a view of them, once for each use."""
    for use in (use for view in views(*values) for use in view.uses):
        if not isinstance(use.operation, WriteOp) or use.index == 0:
            yield kernel_of(use.operation) or use.operation


def last_readers(value: SSAValue) -> list[Operation]:
    """The final `graph.write` and `graph.return` ops that read `value` or a view of it."""
    return [op for op in readers(value) if isinstance(op, WriteOp | ReturnOp)]


def is_read_from(write: WriteOp, value: SSAValue) -> bool:
    """Whether `value`, or a view of it, is read by `write` or by anything after it."""
    return any(op is write or write.is_before_in_block(op) for op in last_readers(value))


def overwrites(value: SSAValue) -> list[WriteOp]:
    """The writes that may change the memory of `value`."""
    uses = (use for owner in owners(value) for use in owner.uses)
    return [use.operation for use in uses if isinstance(use.operation, WriteOp) and use.index == 1]


def times_returned(*values: SSAValue) -> int:
    """How many of the function's results may be `values` or views of them."""
    return sum(isinstance(op, ReturnOp) for op in readers(*values))
