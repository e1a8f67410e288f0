"""Turns what the caller passes, tensors or NumPy arrays, into memory that the code can read."""

import math
import sys
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ...bfloat16 import BFLOAT16
from ...errors import InputError
from ..memory import require_room
from .signature import Input

LARGEST_ELEMENT = 8


def as_view(value: Any, input: Input) -> np.ndarray:
    """`value` as a NumPy view with its own strides, after a check of its dtype."""
    if not isinstance(value, np.ndarray):
        value = np.asarray(value) if isinstance(value, np.generic) else _from_tensor(value, input)
    if value.dtype != input.dtype:
        raise _wrong_dtype(input, dtype_name(value.dtype))
    return value


def as_array(value: Any, input: Input) -> np.ndarray:
    """`value` as a dense, aligned array. It is copied only if it is not one already."""
    flags = (view := as_view(value, input)).flags
    if input.addressed and not is_laid_out_plainly(value):
        raise InputError(
            f"The model calls as_strided on {input.name}, which is a view of another tensor.\n"
            "Pass a contiguous copy."
        )
    if input.reshaped and not flags.c_contiguous:
        raise InputError(
            f"{input.name} is not contiguous, and the model writes to a reshaped tensor, which is "
            f"a view or a copy depending on that.\nPass {input.name}.contiguous()."
        )
    if flags.c_contiguous and flags.aligned:
        return view
    require_room(view.nbytes)  # an expanded one can be of any size
    return np.array(view, order="C")


class PlainTensors:
    """Finds the memory of dense CPU tensors without making arrays, which takes far longer."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self._inputs = inputs

    @cached_property
    def _dtypes(self) -> list[Any]:
        return [getattr(sys.modules["torch"], dtype_name(input.dtype)) for input in self._inputs]

    def locate(self, values: Sequence[Any]) -> tuple[list[int], tuple[Any, ...]] | None:
        """The addresses and the shapes of the values, or None if any needs `as_array`."""
        if (plain := getattr(sys.modules.get("torch"), "Tensor", None)) is None:
            return None
        try:
            found = [
                x.data_ptr()
                for x, dtype in zip(values, self._dtypes, strict=True)
                if type(x) is plain and x.dtype is dtype and x.is_cpu
                if x.is_contiguous() and not x.is_neg()
            ]
            if len(found) < len(values) or not all(found) or math.gcd(*found) % LARGEST_ELEMENT:
                return None
            return found, tuple([x.shape for x in values])
        except RuntimeError:  # it is sparse or nested, or has no memory of its own
            return None


def has_own_operators(kind: type) -> bool:
    """Whether it is a class of tensors whose `__torch_function__` may change what operators do."""
    own = getattr(getattr(kind, "__torch_function__", None), "__module__", None) or "torch"
    return issubclass(kind, sys.modules["torch"].Tensor) and own.partition(".")[0] != "torch"


def as_plain_tensor(value: Any) -> Any:
    """`value` without a subclass that overrides operators: compiled code sees only the elements."""
    return (
        value.as_subclass(sys.modules["torch"].Tensor) if has_own_operators(type(value)) else value
    )


def is_laid_out_plainly(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.flags.c_contiguous
    return value.is_contiguous() and value.storage_offset() == 0


def from_torch(tensor: Any) -> np.ndarray:
    torch = sys.modules["torch"]
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().resolve_neg().view(torch.uint16).numpy().view(BFLOAT16)
    return tensor.numpy(force=True)


def as_numpy(result: Any) -> np.ndarray:
    return result if isinstance(result, np.ndarray) else from_torch(result)


def to_torch(array: np.ndarray) -> Any:
    torch = sys.modules["torch"]
    if array.dtype.names:
        return torch.from_numpy(array.view(np.uint16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def dtype_name(dtype: np.dtype) -> str:
    return "bfloat16" if dtype == BFLOAT16 else str(dtype)


def dtype_named(name: str) -> np.dtype:
    return BFLOAT16 if name == "bfloat16" else np.dtype(name)


def describe(input: Input) -> str:
    return f"{input.name}: {dtype_name(input.dtype)}{input.shape_text}"


def _from_tensor(value: Any, input: Input) -> np.ndarray:
    torch = sys.modules.get("torch")  # whoever holds a tensor has imported it
    if torch is None or not isinstance(value, torch.Tensor):
        raise InputError(
            f"{input.name} must be a tensor or a NumPy array of "
            f"{dtype_name(input.dtype)}{input.shape_text}, but got a {type(value).__name__}."
        )
    if not value.is_cpu or value.layout is not torch.strided or value.is_nested:
        raise InputError(
            f"{input.name} must be a dense tensor on the CPU, but its layout is {value.layout} "
            f"and its device is {value.device}.\nConvert it with .to_dense() or .cpu()."
        )
    kind = type(value)
    if kind is not torch.Tensor and has_own_operators(kind) and kind.__name__ != input.subclass:
        raise InputError(
            f"{input.name} is a {kind.__name__}, whose __torch_function__ may change the result.\n"
            "Compile with such an example, or pass .as_subclass(torch.Tensor)."
        )
    try:
        return from_torch(value)
    except TypeError:  # NumPy has no such dtype
        raise _wrong_dtype(input, str(value.dtype).removeprefix("torch.")) from None


def _wrong_dtype(input: Input, came: object) -> InputError:
    return InputError(
        f"{input.name} has dtype {came}, but was compiled for {dtype_name(input.dtype)}.\n"
        "Convert it, or compile with an example of this dtype."
    )


def like_inputs(outputs: list[np.ndarray], inputs: Sequence[Any]) -> list[Any]:
    """The outputs as tensors, unless all inputs are NumPy arrays and NumPy has the dtype."""
    if "torch" not in sys.modules:
        return outputs
    if inputs and all(isinstance(x, np.ndarray | np.generic) for x in inputs):
        return [to_torch(output) if output.dtype.names else output for output in outputs]
    return list(map(to_torch, outputs))
