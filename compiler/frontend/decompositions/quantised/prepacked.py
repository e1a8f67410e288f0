"""The weights of `quantize_dynamic`, which PyTorch keeps in C++ objects, as plain tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...torch_compat import class_of_script_object, script_objects_replaced, without_modes

_LINEAR, _TABLE = "quantized.LinearPackedParamsBase", "quantized.EmbeddingPackedParamsBase"
_RECURRENT = "rnn.CellParamsBase"


@dataclass(frozen=True)
class Matrix:
    """A weight of `(codes - zero) * scale + low`. Those three are columns, or single numbers."""

    codes: Tensor
    zero: Tensor | None = None
    scale: Tensor | None = None
    low: Tensor | None = None
    bias: Tensor | None = None

    def dequantised(self) -> Tensor:
        weight = self.codes.float()
        weight = weight if self.zero is None else weight - self.zero
        weight = weight if self.scale is None else weight * self.scale
        return weight if self.low is None else weight + self.low


@dataclass(frozen=True)
class Contents:
    matrices: list[Matrix]
    """One, or for a recurrent layer, that of the input and that of the state."""
    reduces_range: bool = False

    def tensors(self) -> dict[str, Tensor]:
        prefixes = ("ih.", "hh.") if len(self.matrices) == 2 else ("",)
        parts = zip(prefixes, map(vars, self.matrices), strict=False)
        return {x + name: v for x, part in parts for name, v in part.items() if v is not None}


_of_this_trace: ContextVar[dict[int, Contents]] = ContextVar("unpacked")


@contextmanager
def weights_unpacked() -> Iterator[None]:
    """Shows export the tensors in each such object instead of the object, which it cannot trace."""

    def tensors(value: Any) -> dict[str, Tensor] | None:
        return contents_of(value).tensors() if is_prepacked(value) else None

    token = _of_this_trace.set({})
    try:
        with script_objects_replaced(tensors):
            yield
    finally:
        _of_this_trace.reset(token)


def is_prepacked(value: Any) -> bool:
    return class_of_script_object(value).startswith(("quantized.", "rnn."))


def contents_of(packed: Any) -> Contents:
    """The tensors in such an object. Within a trace, they are the same ones each time."""
    if id(packed) not in (known := _of_this_trace.get({})):
        with without_modes():
            known[id(packed)] = _unpacked(packed)
    return known[id(packed)]


def bias_in(value: Any) -> Tensor | None:
    """The bias of a packed Linear, which is the one part of it that can be written."""
    return value.bias() if class_of_script_object(value) == _LINEAR else None


def _unpacked(packed: Any) -> Contents:
    if (kind := class_of_script_object(packed)) == _LINEAR:
        return Contents([_linear(packed)])
    if kind == _TABLE:
        return Contents([_table(packed)])
    if kind == _RECURRENT:
        (_, _, _, flags, linears), _ = packed.__getstate__()
        return Contents(list(map(_linear, linears)), any(flags))
    return Contents([])  # its operators are refused


def _linear(packed: Any) -> Matrix:
    weight, bias = packed.unpack()
    bias = None if bias is None else bias.detach()
    if not weight.is_quantized:
        return Matrix(weight.half(), bias=bias)
    if weight.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        zero, scale = torch.tensor(weight.q_zero_point()), torch.tensor(weight.q_scale())
    else:
        zero, scale = weight.q_per_channel_zero_points(), weight.q_per_channel_scales()
    zero, scale = (x.float().reshape(-1, 1) for x in (zero, scale))
    return Matrix(weight.int_repr(), zero, scale, bias=bias)


def _table(packed: Any) -> Matrix:
    table = torch.ops.quantized.embedding_bag_unpack(packed)
    codes, scale = table.int_repr(), table.q_per_channel_scales().float()[:, None]
    low = -table.q_per_channel_zero_points().float()[:, None] * scale
    if table.dtype is torch.quint4x2:
        codes = torch.stack([codes & 15, codes >> 4], -1).view(table.shape)
        scale, low = scale.half(), low.half()
    return Matrix(codes, None, scale, low)
