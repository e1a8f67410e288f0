"""Turns what the caller passes, tensors or NumPy arrays, into memory that the code can read."""

import sys
from typing import Any

import numpy as np

from ..errors import InputError
from .signature import Input


def as_array(value: Any, input: Input) -> np.ndarray:
    """`value` as a dense, aligned array. It is copied only if it is not one already."""
    if not isinstance(value, np.ndarray):
        value = np.asarray(value) if isinstance(value, np.generic) else _from_tensor(value, input)
    if value.dtype != input.dtype:
        raise _wrong_dtype(input, value.dtype)
    flags = value.flags
    return value if flags.c_contiguous and flags.aligned else np.array(value, order="C")


def _from_tensor(value: Any, input: Input) -> np.ndarray:
    torch = sys.modules.get("torch")  # whoever holds a tensor has imported it
    if torch is None or not isinstance(value, torch.Tensor):
        raise InputError(
            f"{input.name} must be a tensor or a NumPy array of {input.dtype}{input.shape_text}, "
            f"but got a {type(value).__name__}."
        )
    if not value.is_cpu or value.layout is not torch.strided or value.is_nested:
        raise InputError(
            f"{input.name} must be a dense tensor on the CPU, but its layout is {value.layout} "
            f"and its device is {value.device}.\nConvert it with .to_dense() or .cpu()."
        )
    try:
        return value.numpy(force=True)
    except TypeError:  # NumPy has no such dtype
        raise _wrong_dtype(input, str(value.dtype).removeprefix("torch.")) from None


def _wrong_dtype(input: Input, came: object) -> InputError:
    return InputError(
        f"{input.name} has dtype {came}, but was compiled for {input.dtype}.\n"
        "Convert it, or compile with an example of this dtype."
    )


def like_inputs(outputs: list[np.ndarray], inputs: list[Any]) -> list[Any]:
    """Tensors, unless every input came as a NumPy array."""
    torch = sys.modules.get("torch")
    if torch is None or (inputs and all(isinstance(x, np.ndarray | np.generic) for x in inputs)):
        return outputs
    return [torch.from_numpy(output) for output in outputs]
