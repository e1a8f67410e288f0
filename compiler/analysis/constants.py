"""Constant evaluation of values that depend only on weights, such as `w.T`, `w[:64]` or `g / s`."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
from xdsl.ir import OpResult, SSAValue

from ...dialects import aten
from ...dialects.aten.call import AtenOp, Number, map_leaves
from ...dialects.graph import WeightOp
from ...dialects.index import Expr
from ...dialects.tensor import TensorType, type_of
from ...lowering.compilation import Weights, weight_name
from .rounding import rounded, widened

# Each takes its op's arguments, with float64 arrays for tensors. The result is then rounded.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "aten._to_copy": lambda input: input,
    "aten.add": lambda input, other, alpha: input + np.multiply(other, alpha),
    "aten.sub": lambda input, other, alpha: input - np.multiply(other, alpha),
    "aten.mul": lambda input, other: np.multiply(input, other),
    "aten.div": lambda input, other: np.divide(input, other),
    "aten.neg": lambda input: -input,
    "aten.exp": lambda input: np.exp(input),
    "aten.sqrt": lambda input: np.sqrt(input),
    "aten.rsqrt": lambda input: 1 / np.sqrt(input),
    "aten.reciprocal": lambda input: 1 / input,
    "aten.linalg_vector_norm": lambda input, ord, dim, keepdim: np.linalg.vector_norm(
        input, ord=ord, axis=aten.reduced_axes(input.ndim, dim), keepdims=keepdim
    ),
    "aten.scalar_tensor": lambda s: s,
    "aten.full": lambda size, fill_value: fill_value,
}
_MOVES = aten.ReshapeOp, aten.PermuteOp, aten.ExpandOp, aten.AxisViewOp


class Constants:
    """Tells which values are constant, and evaluates them lazily. Weight views take no memory."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._is_constant: dict[SSAValue, bool] = {}

    def __contains__(self, value: SSAValue | Number | None) -> bool:
        if not isinstance(value, SSAValue):
            return not isinstance(value, Expr)
        for step in _upstream(value, self._is_constant):
            op = step.owner
            self._is_constant[step] = isinstance(op, WeightOp) or (
                _can_compute(step) and all(self._is_constant[x] for x in _operands(step))
            )
        return self._is_constant[value]

    def of(self, value: SSAValue) -> np.ndarray:
        assert value in self
        arrays: dict[SSAValue, np.ndarray] = {}
        for step in _upstream(value, {}):
            stored = self._weights.of(step)
            arrays[step] = _compute(step, arrays) if stored is None else stored
        return arrays[value]

    def wide(self, value: SSAValue | Number | None, absent: float = 0) -> np.ndarray:
        if isinstance(value, SSAValue):
            return widened(self.of(value))
        return np.asarray(absent if value is None else value, np.float64)

    def name(self, value: SSAValue) -> str:
        """The name of the first weight that `value` is computed from."""
        weights = (step for step in _upstream(value, {}) if isinstance(step.owner, WeightOp))
        return next(map(weight_name, weights), "constant")


def _can_compute(value: SSAValue) -> bool:
    op, type = value.owner, type_of(value)
    if not isinstance(op, AtenOp):
        return False
    if not isinstance(op, _MOVES) and not (op.name in _ARITHMETIC and type.dtype.is_float):
        return False
    if isinstance(op, aten.ToCopyOp) and _widens_a_matrix(type_of(op.input), type):
        return False
    literals: list[Any] = []
    map_leaves(list(op.arguments.values()), literals.append)
    is_static = all(extent.constant is not None for extent in type.shape)
    return is_static and not any(isinstance(literal, Expr) for literal in literals)


def _widens_a_matrix(old: TensorType, new: TensorType) -> bool:
    """A weight that arrives in fewer bits than it is used in must not be stored in more."""
    return old.rank > 1 and old.dtype.bits < min(new.dtype.bits, 32)


def _operands(value: SSAValue) -> tuple[SSAValue, ...]:
    return tuple(value.op.operands) if isinstance(value, OpResult) and _can_compute(value) else ()


def _upstream(value: SSAValue, known: dict[SSAValue, bool]) -> list[SSAValue]:
    """`value` and its dependencies in topological order, without those in `known`.

    It does not recurse, since a chain may be long.
    """
    ordered: dict[SSAValue, None] = {}
    pending = [value]
    while pending:
        if (current := pending.pop()) not in known and current not in ordered:
            missing = [x for x in _operands(current) if x not in known and x not in ordered]
            if missing:
                pending += [current, *reversed(missing)]
            else:
                ordered[current] = None
    return list(ordered)


def _compute(value: SSAValue, arrays: dict[SSAValue, np.ndarray]) -> np.ndarray:
    op = value.owner
    assert isinstance(value, OpResult) and isinstance(op, AtenOp)
    dtype, shape = type_of(value).dtype, [extent.evaluate({}) for extent in type_of(value).shape]

    def along(op: aten.AxisViewOp, part: slice | int) -> np.ndarray:
        axis = op.arguments["dim"] % type_of(op.input).rank
        return arrays[op.input][(*[slice(None)] * axis, part, ...)]

    match op:
        case aten.ReshapeOp():
            return arrays[op.input].reshape(shape)
        case aten.PermuteOp():
            return arrays[op.input].transpose(op.order)
        case aten.ExpandOp():
            return np.broadcast_to(arrays[op.input], shape)
        case aten.SelectOp(index=int(index)):
            return along(op, index)
        case aten.SliceOp():
            return along(op, slice(op.start, op.end, op.step))
        case aten.SplitOp():
            ends = [0, *accumulate(op.split_sizes)]
            return along(op, slice(ends[value.index], ends[value.index + 1]))
    wide = {
        n: widened(arrays[x]) if isinstance(x, SSAValue) else x for n, x in op.arguments.items()
    }
    with np.errstate(all="ignore"):
        result = np.asarray(_ARITHMETIC[op.name](**wide), np.float64)
    return np.broadcast_to(rounded(result, dtype), shape)
