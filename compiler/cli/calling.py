"""`stepwell run` and `stepwell bench`. They need neither PyTorch nor xDSL."""

import math
import time
from argparse import Namespace
from collections.abc import Sequence

import numpy as np

from ...bfloat16 import BFLOAT16, to_bfloat16, without_bfloat16
from ...errors import Error, InputError
from ...runtime.call.arrays import as_numpy, describe, dtype_name
from ...runtime.call.signature import DynamicAxis, Input, Signature, Size
from ...runtime.function import Function
from ...runtime.loading import runnable_program
from ...runtime.program import Program
from ...runtime.threads.pool import check_threads
from ..stages.array_files import check_output, read_arrays, write_arrays

_LEAST_CALLS, _TYPICAL_SIZE = 5, 64


def run(options: Namespace) -> None:
    program, function = _loaded(options)
    signature = program.widest_signature
    if options.output is not None:
        check_output(options.output, signature.output_names)
    results = function(*(inputs := _given_inputs(signature, options.inputs)))
    names = program.signatures[
        function._lay_out(tuple(x.shape for x in inputs)).variant
    ].output_names
    arrays = (without_bfloat16(as_numpy(result)) for result in results)
    outputs = dict(zip(names, arrays, strict=True))
    if options.output is not None:
        write_arrays(options.output, outputs)
    for name, array in outputs.items():
        print(_described(name, array))
        if options.output is None:
            print(np.array2string(array, threshold=100))


def bench(options: Namespace) -> None:
    if not 0 <= options.seconds < math.inf:
        raise Error(f"--seconds is {options.seconds}. Give a number from 0 up.")
    if options.inputs and options.size:
        raise Error("The inputs have their own sizes. Give either inputs or --size.")
    program, function = _loaded(options)
    signature = program.widest_signature
    if options.inputs:
        function(*(inputs := _given_inputs(signature, options.inputs)))
    else:
        inputs = _made_up_inputs(signature, function, _sizes(signature, options.size))
    times, end = [], time.perf_counter() + options.seconds
    while (start := time.perf_counter()) < end or len(times) < _LEAST_CALLS:
        function(*inputs)
        times.append(time.perf_counter() - start)
    fastest, median, slow = np.percentile(times, [0, 50, 99]) * 1e3
    for input, array in zip(signature.inputs, inputs, strict=True):
        print(_described(input.name, array))
    print(f"{len(times)} calls, {function._threads} thread(s), code for {function._build.target}")
    print(f"median {median:.3f} ms, fastest {fastest:.3f} ms, 99th percentile {slow:.3f} ms")


def _loaded(options: Namespace) -> tuple[Program, Function]:
    """Loads the program, with a flat function: files cannot hold nested arguments or constants."""
    check_threads(options.threads, Error)
    program = runnable_program(options.file, not options.no_verify)
    flat = program.with_signatures([x.flattened() for x in program.signatures])
    return program, Function(flat, options.threads)


def _given_inputs(signature: Signature, arguments: Sequence[str]) -> list[np.ndarray]:
    by_position, by_name = read_arrays(arguments)
    names = [input.name for input in signature.inputs]
    unnamed = [name for name in names if name not in by_name]
    if set(by_name) - set(names) or len(by_position) != len(unnamed):
        came = [f"{len(by_position)} by position", *by_name] if by_position else by_name
        raise InputError(
            f"The model takes {'; '.join(map(describe, signature.inputs)) or 'no inputs'}, "
            f"but got {', '.join(came) or 'none'}. Give each once, by position or by its name."
        )
    by_name |= dict(zip(unnamed, by_position, strict=True))
    return [_narrowed(by_name[input.name], input) for input in signature.inputs]


def _sizes(signature: Signature, arguments: Sequence[str]) -> dict[Size, int]:
    axes = (axis for input in signature.inputs for axis in input.shape[:1])
    first = {axis.size for axis in axes if isinstance(axis, DynamicAxis)}
    sizes = {
        size: min(max(1 if size in first else _TYPICAL_SIZE, size.least), size.most or 2**63)
        for size in signature.sizes
    }
    named = {size.name: size for size in sizes}
    for argument in arguments:
        name, _, value = argument.partition("=")
        if name not in named or not value.isdecimal() or len(value) > 18:
            raise InputError(
                f"Cannot use --size {argument}. Give a name and a whole number, as in batch=8. "
                f"The dynamic sizes are: {', '.join(named) or 'none'}."
            )
        sizes[named[name]] = int(value)
    return sizes


def _made_up_inputs(
    signature: Signature, function: Function, sizes: dict[Size, int]
) -> list[np.ndarray]:
    """Synthetic inputs for a benchmark: random floats, and ones for integers and bools.

    Ones make a full mask. If they are refused, as by a table with only one row, zeros are used.
    """
    shapes = [
        tuple(x if isinstance(x, int) else sizes[x.size] * x.scale + x.offset for x in input.shape)
        for input in signature.inputs
    ]
    signature.solve(shapes)
    random = np.random.default_rng(0)

    def tried_with(integer: int) -> list[np.ndarray]:
        inputs = []
        for input, shape in zip(signature.inputs, shapes, strict=True):
            if math.prod(shape) >= 2**56:
                raise MemoryError(f"{input.name} would have the shape {list(shape)}")
            is_whole = input.dtype.kind in "biu"
            values = np.full(shape, integer) if is_whole else random.standard_normal(shape)
            dtype = np.float32 if input.dtype == BFLOAT16 else input.dtype
            inputs.append(_narrowed(np.asarray(values, dtype), input))
        function(*inputs)
        return inputs

    try:
        return tried_with(1)
    except InputError:
        return tried_with(0)


def _narrowed(array: np.ndarray, input: Input) -> np.ndarray:
    """Rounds a float32 array to nearest for a bfloat16 input, a type that NumPy's files lack."""
    if input.dtype != BFLOAT16 or array.dtype != np.float32:
        return array
    return to_bfloat16(array)


def _described(name: str, array: np.ndarray) -> str:
    return f"{name}: {dtype_name(array.dtype)}{list(array.shape)}"
