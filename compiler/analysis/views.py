"""Follows one element through chains of reshapes, permutes and expands, as a symbolic index."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias, TypeGuard

from xdsl.ir import Operation, SSAValue

from ...dialects import index
from ...dialects.aten import ExpandOp, PermuteOp, ReshapeOp
from ...dialects.index import Expr, Shape, flatten, unbroadcast, unflatten, unpermute
from ...dialects.tensor import shape_of, type_of

# These keep every element exactly once.
RearrangingOp: TypeAlias = ReshapeOp | PermuteOp


def any_index(value: SSAValue) -> Shape:
    """An index into `value` with a variable for each axis."""
    return tuple(index.axis(f"i{n}", extent) for n, extent in enumerate(shape_of(value)))


def can_follow(at: Shape) -> bool:
    return index.count_calls(at) <= index.MOST_CALLS


def index_in_input(op: RearrangingOp | ExpandOp, at: Shape) -> Shape:
    if isinstance(op, PermuteOp):
        return unpermute(at, op.order)
    if isinstance(op, ExpandOp):
        return unbroadcast(at, shape_of(op.input))
    return unflatten(flatten(at, op.result.type.shape), shape_of(op.input))


def index_in_result(op: RearrangingOp, at: Shape) -> Shape:
    if isinstance(op, PermuteOp):
        return tuple(at[axis] for axis in op.order)
    return unflatten(flatten(at, shape_of(op.input)), op.result.type.shape)


def sources(value: SSAValue, at: Shape) -> Iterator[tuple[SSAValue, Shape]]:
    """`value` and each tensor that it is a view of, with the index of the element `at` there."""
    yield value, at
    while isinstance(op := value.owner, RearrangingOp | ExpandOp) and can_follow(at):
        value, at = op.input, index_in_input(op, at)
        yield value, at


def keeps_order(op: object) -> TypeGuard[RearrangingOp | ExpandOp]:
    """Whether `op` is a reshape, or a permute or an expand that amounts to one."""
    if isinstance(op, PermuteOp):
        moved = [axis for axis in op.order if shape_of(op.input)[axis] != 1]
        return moved == sorted(moved)
    if isinstance(op, ExpandOp):
        return op.result.type.elements == type_of(op.input).elements
    return isinstance(op, ReshapeOp)


def reshaped_from(value: SSAValue) -> list[SSAValue]:
    """`value`, and each tensor that it is a reshape of."""
    chain = [value]
    while keeps_order(op := chain[-1].owner):
        chain.append(op.input)
    return chain


def earlier_form(value: SSAValue, shape: Shape) -> SSAValue | None:
    """The earliest tensor of `shape` that `value` is a reshape of, or None."""
    return next((form for form in reshaped_from(value)[::-1] if shape_of(form) == shape), None)


def rearrangements(value: SSAValue) -> list[SSAValue]:
    """`value`, and every tensor derived from it by reshapes and permutes."""
    found = [value]
    for form in found:
        found += [op.result for op in users(form) if isinstance(op, RearrangingOp)]
    return found


def users(value: SSAValue) -> list[Operation]:
    return list(dict.fromkeys(use.operation for use in value.uses))


def depends_only_on(at: Sequence[Expr], axis: Expr) -> bool:
    return all(variable in axis.variables for position in at for variable in position.variables)


def is_per_column(addend: SSAValue, columns: Expr) -> bool:
    """Whether `addend`, when broadcast, is the same in every row of that many columns."""
    shape = shape_of(addend)
    return all(extent == 1 for extent in shape[:-1]) and shape[-1:] in ((), (1,), (columns,))
