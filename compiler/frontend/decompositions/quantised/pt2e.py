"""The operators of `quantized_decomposed`, which PT2E leaves in a graph.

They differ in where they round, and in which dtype. Each formula here does so as its operator does.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ...torch_compat import asymmetric_token_grid

_FORMULAS: dict[str, Callable[..., Any]] = {}


def formulas_of(operators: Iterable[Any]) -> dict[Any, Callable[..., Any]]:
    """The formulas of those operators that are PT2E's. They exist only once PT2E is imported."""
    own = (x for x in operators if getattr(x, "namespace", None) == "quantized_decomposed")
    return {x: _FORMULAS[name] for x in own if (name := x.overloadpacket.__name__) in _FORMULAS}


def _formula(function: Callable[..., Any]) -> Callable[..., Any]:
    _FORMULAS[function.__name__] = function
    return function


def _number(value: Any, dtype: torch.dtype) -> Any:
    """A number, or the one in a tensor, as an operand of arithmetic in `dtype`."""
    return value.reshape(()).to(dtype) if torch.is_tensor(value) else value


def _along(axis: int, input: Tensor, values: Tensor) -> Tensor:
    return values.reshape([-1 if n == axis % input.ndim else 1 for n in range(input.ndim)])


def _in_groups(input: Tensor, size: int, values: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix with an axis for its groups, and one value for each, which broadcast to it."""
    groups = input.unflatten(-1, (-1, min(size, input.shape[-1])))
    return groups, values.reshape(*groups.shape[:-1] if values.numel() > 1 else (), 1)


@_formula
def quantize_per_tensor(
    input: Tensor, scale: Any, zero: Any, least: Any, most: Any, dtype: torch.dtype
) -> Tensor:
    zero, least, most = (_number(x, torch.float32) for x in (zero, least, most))
    steps = input.float() * _number(1.0 / _number(scale, torch.float64), torch.float32)
    return (steps.round() + zero).clamp(least, most).to(dtype)


@_formula
def dequantize_per_tensor(
    input: Tensor, scale: Any, zero: Any, *_: Any, out_dtype: torch.dtype | None = None
) -> Tensor:
    dtype = out_dtype or torch.float32
    wide = torch.promote_types(dtype, torch.float32)
    return (input.to(dtype) - _number(zero, wide)) * _number(scale, wide)


@_formula
def quantize_per_channel(
    input: Tensor, scales: Tensor, zeros: Tensor, axis: int, least: int, most: int, dtype: Any
) -> Tensor:
    steps = input.float() * (1.0 / _along(axis, input, scales))
    return (steps.round() + _along(axis, input, zeros)).clamp(least, most).to(dtype)


@_formula
def dequantize_per_channel(
    input: Tensor, scales: Tensor, zeros: Tensor | None, axis: int, *_: Any, out_dtype: Any = None
) -> Tensor:
    steps = input if zeros is None else input - _along(axis, input, zeros)
    return (steps * _along(axis, input, scales)).to(out_dtype or torch.float32)


@_formula
def fake_quant_per_channel(
    input: Tensor, scales: Tensor, zeros: Tensor, axis: int, least: int, most: int
) -> Tensor:
    grid = scales.float(), zeros.int(), axis, least, most
    return dequantize_per_channel(quantize_per_channel(input, *grid, torch.float32), *grid)


@_formula
def quantize_per_token(
    input: Tensor, scales: Tensor, zeros: Tensor, least: int, most: int, dtype: torch.dtype
) -> Tensor:
    return (input * (1.0 / scales) + zeros).round().clamp(least, most).to(dtype)


@_formula
def dequantize_per_token(
    input: Tensor, scales: Tensor, zeros: Tensor, least: int, most: int, dtype: Any, output: Any
) -> Tensor:
    return ((input - zeros) * scales).to(output)


@_formula
def quantize_per_channel_group(
    input: Tensor, scales: Tensor, zeros: Tensor, least: int, most: int, dtype: Any, size: int
) -> Tensor:
    (groups, scales), (_, zeros) = (_in_groups(input, size, x) for x in (scales, zeros))
    return quantize_per_token(groups, scales, zeros, least, most, dtype).flatten(-2)


@_formula
def dequantize_per_channel_group(
    input: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    least: int,
    most: int,
    dtype: torch.dtype,
    size: int,
    output: torch.dtype,
) -> Tensor:
    groups, scales = _in_groups(input, size, scales)
    steps = groups if zeros is None else groups - _in_groups(input, size, zeros)[1]
    return (steps * scales).flatten(-2).to(output)


@_formula
def convert_element_type(input: Tensor, dtype: torch.dtype) -> Tensor:
    return input.to(dtype)


def _range_with_zero(input: Tensor, axis: int | tuple[()] = ()) -> tuple[Tensor, Tensor]:
    return input.amin(axis, True).clamp(max=0), input.amax(axis, True).clamp(min=0)


@_formula
def choose_qparams(
    input: Tensor, least: int, most: int, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    low, high = (x.reshape(1) for x in _range_with_zero(input))
    scale = ((high - low) / (most - least)).float().clamp(min=eps)
    zero = (least - (low / scale).round()).clamp(least, most)
    return scale.double(), zero.to(dtype).long()  # the lowering then knows it to be a code


@_formula
def choose_qparams_symmetric(
    input: Tensor, least: int, most: int, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    scale = (input.abs().amax().reshape(1) / ((most - least) / 2)).float().clamp(min=eps)
    return scale.double(), torch.full([1], 128 * (dtype is torch.uint8))


@_formula
def choose_qparams_per_token(input: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    largest = input.abs().amax(-1, keepdim=True)
    scales = (largest.float() if input.dtype is torch.float16 else largest).clamp(min=1e-5) / 127
    return scales, torch.zeros_like(scales)


@_formula
def choose_qparams_per_token_asymmetric(input: Tensor, dtype: torch.dtype) -> Any:
    """PyTorch has this operator twice, and can decompose the other."""
    return asymmetric_token_grid(input, dtype)
