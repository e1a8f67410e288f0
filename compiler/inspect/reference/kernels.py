"""Evaluates each kind of kernel, from the values that its body yields."""

from dataclasses import replace

import numpy as np

from ....dialects import kernel
from ....dialects.tensor import LEAST_SCALE, DType
from ....lowering.kernel.precision.rotation import rotated
from ...frontend.comparison.in_pytorch import sorted_positions
from .bodies import COMBINERS, Scope, widest
from .scalars import converted
from .transforms import eliminated, fourier


def evaluate_kernel(op: kernel.TensorOp, scope: Scope) -> np.ndarray:
    shape, dtype = list(map(scope.number, op.result.type.shape)), op.result.type.dtype
    if 0 in shape:
        return np.zeros(shape, dtype.numpy)
    match op:
        case kernel.BandsOp():
            elements = _bands(op, scope, np.zeros(shape, dtype.numpy))
        case kernel.ScatterOp():
            base = np.zeros(shape, dtype.numpy) if op.base is None else scope.tensor(op.base)
            elements = _scatter(op, scope, base)
        case kernel.ScanOp():
            values = widest(scope.yielded(op)[0])
            elements = COMBINERS[op.mode.data].accumulate(values, op.dimension, values.dtype)
        case kernel.SortOp():
            first = op.first and scope.number(op.first.data[0])
            elements = sorted_positions(scope.yielded(op)[0], op.mode.data, first)
        case kernel.FourierOp():
            elements = fourier(op.mode.data, *scope.yielded(op))
        case kernel.EliminateOp():
            elements = eliminated(op.mode.data, *scope.yielded(op))
        case _:
            (elements,) = scope.yielded(op)
    if dtype.is_quantised and not isinstance(op, kernel.BandsOp):
        elements = _quantised(rotated(elements) if dtype is DType.q8h else elements)
    return np.array(converted(elements, dtype), order="C")


def _quantised(groups: np.ndarray) -> np.ndarray:
    """The floats that the bytes of each group stand for."""
    scales = np.maximum(np.abs(groups).max(-1, keepdims=True) * np.float32(1 / 127), LEAST_SCALE)
    return np.rint(groups * (1 / scales)) * scales


def holds(check: kernel.CheckOp, scope: Scope) -> bool:
    (values,) = scope.yielded(check)
    if check.bounds is None:
        return bool(values.all())
    lowest, limit = map(scope.number, check.bounds.data)
    return bool(((lowest <= values) & (values < limit)).all())


def _scatter(op: kernel.ScatterOp, scope: Scope, base: np.ndarray) -> np.ndarray:
    positions, values = (x.reshape(-1) for x in scope.yielded(op))
    elements = converted(base, DType.of_scalar(op.yielded[1].type)).flatten()
    if (positions < 0).any():
        raise IndexError(f"it writes outside {op.result.type.text}")
    if op.mode.data in COMBINERS:
        COMBINERS[op.mode.data].at(elements, positions, values)
    else:
        elements[positions] = values
    return elements.reshape(base.shape)


def _bands(op: kernel.BandsOp, scope: Scope, whole: np.ndarray) -> np.ndarray:
    start = op.yielded[0].owner
    assert isinstance(start, kernel.IndexOp)
    for point in np.ndindex(*map(scope.number, op.extents)):
        bands = {}
        inside = replace(
            scope,
            tensor=lambda value: bands[value] if value in bands else scope.tensor(value),
            values=dict(zip(op.axes, map(np.asarray, point), strict=True)),
        )
        for step in op.steps:
            bands[step.result] = evaluate_kernel(step, inside)
        band, corner = bands[op.yielded[1]], np.unravel_index(inside.evaluate(start), whole.shape)
        whole[tuple(map(slice, corner, np.add(corner, band.shape)))] = band
    return whole
