"""Recognises the ops that compute `x * scale + shift`, with constant scales and shifts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias, TypeGuard

import numpy as np
from xdsl.ir import Operation, SSAValue

from ...dialects.aten import AddOp, BatchNormOp, BatchStatisticsNormOp, DivOp, MulOp, SubOp
from ...dialects.index import Expr, Shape, unbroadcast
from ...dialects.tensor import shape_of, type_of
from .constants import Constants
from .views import depends_only_on

NormOp: TypeAlias = BatchNormOp | BatchStatisticsNormOp
ArithmeticOp: TypeAlias = AddOp | SubOp | MulOp | DivOp


@dataclass(frozen=True)
class Affine:
    """The `scale` and `shift` of `x * scale + shift`, as float64 arrays that broadcast together."""

    scale: np.ndarray
    shift: np.ndarray

    def per_channel(self, at: Shape, channel: Expr, count: Expr) -> Affine | None:
        """The scale and shift as vectors over `channel`, or None if they vary along another axis.

        `at` is the symbolic index of an element, and `count` the number of channels.
        """
        scale, shift = np.broadcast_arrays(self.scale, self.shift)
        index = unbroadcast(at, scale.shape)
        if not depends_only_on(index, channel):
            return None
        channels = np.arange(count.evaluate({}))
        picked = tuple(at.evaluate(dict.fromkeys(channel.variables, channels)) for at in index)
        return Affine(*(np.broadcast_to(x[picked], channels.shape) for x in (scale, shift)))


def scales_or_shifts(
    op: Operation, x: SSAValue, constants: Constants
) -> TypeGuard[NormOp | ArithmeticOp]:
    """Whether `op` is a BatchNorm of `x`, or `x` plus, minus, times or over a constant."""
    if isinstance(op, NormOp):
        return op.input is x
    if not isinstance(op, ArithmeticOp) or op.arguments.get("alpha") not in constants:
        return False
    if op.input is x:
        return op.other in constants
    return op.input in constants and not isinstance(op, DivOp)


def obstacle(op: NormOp | ArithmeticOp, x: SSAValue, constants: Constants) -> str | None:
    """Why `op` cannot be replaced by an `Affine`, or None if it can."""
    if isinstance(op, BatchStatisticsNormOp):
        return "it has no running statistics, and takes those of each batch"
    if isinstance(op, BatchNormOp) and not all(value in constants for value in op.inputs[1:]):
        return "a parameter is not constant"
    if not type_of(x).dtype.is_float:
        return "the product is of integers, which float64 cannot hold"
    if op.result.type != x.type or any(extra.uses for extra in op.outputs[1:]):
        return "it changes the shape or the dtype"
    return None


def affine_of(op: NormOp | ArithmeticOp, x: SSAValue, constants: Constants) -> Affine:
    wide = constants.wide
    if isinstance(op, NormOp):
        assert isinstance(op, BatchNormOp)
        scale = wide(op.weight, absent=1) / np.sqrt(wide(op.running_var) + op.eps)
        shift = wide(op.bias) - wide(op.running_mean) * scale
        along_axis_1 = [len(scale)] + [1] * (len(shape_of(x)) - 2)
        return Affine(scale.reshape(along_axis_1), shift.reshape(along_axis_1))
    constant = wide(op.other if op.input is x else op.input)
    if isinstance(op, MulOp | DivOp):
        return Affine(constant if isinstance(op, MulOp) else 1 / constant, wide(0))
    factor = wide(op.alpha) * (-1 if isinstance(op, SubOp) else 1)
    return Affine(wide(1), constant * factor) if op.input is x else Affine(factor, constant)
