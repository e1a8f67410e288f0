"""The inputs that quantisation error is measured on: the examples, and a test tone beside them.

Examples often only give shapes. One that holds a single value says nothing about real inputs, so it
is filled with random ones. White noise still hides what matters in real signals, that weak parts
stand beside strong ones. So in a second call, floats are replaced by a tone with a little noise.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from ...dialects.graph import FuncOp, RequireOp, ops_in
from ...dialects.index import Var
from ...dialects.kernel import CheckOp
from ...dialects.tensor import DType, type_of
from ...errors import InputError
from ...lowering.compilation import Sample
from ...runtime.call.signature import Signature
from ..analysis.rounding import rounded, widened
from ..inspect.probes import inputs_of, sizes_of

# Without examples, all dynamic sizes take the first of these that the model accepts.
SIZES = (8, 2, 32, 128, 1024, 16384)
# In radians for each element. It divides no usual width.
PITCH = 0.37
NOISE = 1e-3
# An input with fewer numbers is no signal, but a few features or settings.
FEWEST_IN_A_SIGNAL = 16


def example_of(
    signature: Signature, arguments: tuple[tuple[Any, ...], Mapping[str, Any]] | None
) -> Sample | None:
    """The example arguments as a `Sample`. None if there are none, or a call would refuse them."""
    if arguments is None:
        return None
    try:
        inputs = inputs_of(signature, *arguments)
        return Sample(inputs, sizes_of(signature, inputs))
    except InputError:
        return None


def candidates(function: FuncOp, example: Sample | None) -> Iterator[Sample]:
    """Inputs to measure on, the most telling first. The model may refuse any of them."""
    for sample in chain([example] if example else [], _blanks(function)):
        yield _filled(function, sample)
        yield sample


def with_tones(function: FuncOp, sample: Sample) -> Sample | None:
    """`sample` with each signal input replaced by a test tone, or None if no input is a signal.

    Caches and masks are no signals.
    """
    written = {write.target for write in function.writes}
    tones = {
        n: _tone_like(array)
        for n, (value, array) in enumerate(zip(function.block.args, sample.inputs, strict=True))
        if value not in written and _may_be_a_signal(array)
    }
    inputs = [tones.get(n, array) for n, array in enumerate(sample.inputs)]
    return replace(sample, inputs=inputs) if tones else None


def _blanks(function: FuncOp) -> Iterator[Sample]:
    """Calls with inputs of zeros and ones, for a program that comes without valid examples."""
    types = list(map(type_of, function.block.args))
    required = [op for op in function.block.ops if isinstance(op, RequireOp) and op.is_known_ahead]
    for wanted in SIZES if function.sizes.data else SIZES[:1]:
        sizes = {
            Var(size.name, is_size=True): max(size.least, min(wanted, size.most or wanted))
            for size in function.sizes.data
        }
        if any(op.slack.data[0].evaluate(sizes) < 0 for op in required):
            continue
        shapes = [[int(extent.evaluate(sizes)) for extent in type.shape] for type in types]
        for integer in (1, 0):
            inputs = [
                np.zeros(shape, type.dtype.numpy)
                if type.dtype.is_float
                else np.full(shape, integer, type.dtype.numpy)
                for type, shape in zip(types, shapes, strict=True)
            ]
            yield Sample(inputs, sizes)


def _filled(function: FuncOp, sample: Sample) -> Sample:
    """`sample` with random values in each input that holds only one repeated value.

    Floats are drawn between 0 and that value (1 if it is 0), and indices from their whole range.
    """
    written, random = {write.target for write in function.writes}, np.random.default_rng(0)

    def filled(value: SSAValue, array: np.ndarray) -> np.ndarray:
        if value in written or array.size < 2 or (array != array.flat[0]).any():
            return array
        if (dtype := DType.of(array)).is_float:
            return rounded(random.random(array.shape) * (widened(array).flat[0] or 1), dtype)
        if array.dtype.kind != "b" and (limit := _limit_of_index(function, value, sample)):
            most = min(limit - 1, np.iinfo(array.dtype).max)
            return random.integers(0, most, array.shape, array.dtype, endpoint=True)
        return array

    return replace(sample, inputs=list(map(filled, function.block.args, sample.inputs)))


def _limit_of_index(function: FuncOp, input: SSAValue, sample: Sample) -> int | None:
    """The length of the shortest axis that this input is checked against, as token ids are."""
    limits = [
        op.bounds.data[1]
        for op in ops_in(function.block)
        if isinstance(op, CheckOp) and op.bounds is not None and set(op.inputs()) == {input}
    ]
    return min(
        (int(x.evaluate(sample.sizes)) for x in limits if not x.is_data_dependent), default=None
    )


def _may_be_a_signal(array: np.ndarray) -> bool:
    if not DType.of(array).is_float or array.size < FEWEST_IN_A_SIGNAL:
        return False
    numbers = widened(array)
    low, high = numbers.min(), numbers.max()
    is_mask = ((numbers == low) | (numbers == high)).all()
    return bool(np.isfinite([low, high]).all() and not is_mask)


def _tone_like(array: np.ndarray) -> np.ndarray:
    """A tone with the mean and the spread of `array`, and within its range."""
    numbers, noise = widened(array), np.random.default_rng(0).standard_normal(array.shape)
    tone = np.sin(PITCH * np.arange(array.size)).reshape(array.shape) + NOISE * noise
    low, mean, high = numbers.min(), numbers.mean(), numbers.max()
    amplitude = min(numbers.std(), mean - low, high - mean) / np.abs(tone).max()
    return rounded(mean + amplitude * tone, DType.of(array))
