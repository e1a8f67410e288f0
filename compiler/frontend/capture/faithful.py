"""Intercepts the calls that export would record differently from how eager PyTorch runs them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx.experimental import proxy_tensor
from torch.overrides import TorchFunctionMode

from ..decompositions import fourier, packed, recurrent
from ..decompositions.quantised import dynamic
from ..decompositions.table import aten
from ..torch_compat import (
    IS_ALL_TRUE,
    ISTFT,
    PACK_SEQUENCES,
    PAD_SEQUENCES,
    packed_batches_uncounted,
    recorded_autocast_blocks,
    sizes_rounded_by,
)


def _asserted(are_valid: torch.Tensor) -> torch.Tensor:
    aten._assert_async.msg(are_valid.all(), "a distribution's parameters and values must be valid")
    return torch.tensor(True)


# Export cannot trace these, or would unroll them.
_TRACEABLE: dict[Any, Any] = {
    **recurrent.LAYERS,
    **dict.fromkeys(ISTFT, fourier.istft),
    PACK_SEQUENCES: packed.pack,
    PAD_SEQUENCES: packed.pad,
    IS_ALL_TRUE: _asserted,
}


class _AsInEager(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._blocks, self._first = recorded_autocast_blocks(), _autocast()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # in a branch or a loop
            return func(*args, **kwargs)
        if func == torch.Tensor.data.__get__:  # pyright: ignore[reportAttributeAccessIssue]
            return args[0].detach()  # export loses a write through .data
        if func is torch.Tensor.contiguous:
            return _contiguous(*args, **kwargs)
        if func is torch.Tensor.__getitem__ and (batch := packed.known_batch(*args)) is not None:
            return batch
        func = _TRACEABLE.get(func) or dynamic.traceable(func)
        if (dtype := _autocast()) == self._recorded_autocast() or getattr(
            func, "__name__", ""
        ) == "__get__":
            return func(*args, **kwargs)
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            return func(*args, **kwargs)

    def _recorded_autocast(self) -> torch.dtype | None:
        """The autocast dtype that the graph has recorded at this point, or None if it is off.

        Export records `with torch.autocast`, but not `torch.set_autocast_enabled`.
        """
        for device, dtype, is_enabled, *_ in (node.args for node in reversed(self._blocks)):
            if device == "cpu":
                return dtype if is_enabled else None  # pyright: ignore[reportReturnType]
        return self._first


def _autocast() -> torch.dtype | None:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


@contextmanager
def autocast_restored() -> Iterator[None]:
    """Restores the CPU autocast settings on exit, since a model may leave them changed."""
    is_enabled, dtype = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    try:
        yield
    finally:
        torch.set_autocast_enabled("cpu", is_enabled)
        torch.set_autocast_dtype("cpu", dtype)


def _contiguous(tensor: torch.Tensor, **options: Any) -> torch.Tensor:
    """Always records `contiguous`, since whether it copies depends on the sizes and the strides.

    Its result is another object than its operand, or the graph could not tell the two apart.
    """
    mode: Any = proxy_tensor.get_proxy_mode()
    if mode is not None and (slot := proxy_tensor.get_proxy_slot(tensor, mode.tracer, None)):
        with proxy_tensor.disable_proxy_modes_tracing():
            tensor = tensor.detach()
        proxy_tensor.set_proxy_slot(tensor, mode.tracer, slot)
    return aten.contiguous.default(tensor, **options)


def _rounded(size: Any, digits: int | None = None) -> Any:
    """`round(size, digits)` for a dynamic size, where PyTorch's own ignores the digits.

    As in Python, a tie goes to the even multiple.
    """
    if digits is None or digits >= 0:
        return size
    unit = 10**-digits
    return (size + unit // 2 - 1 + size // unit % 2) // unit * unit


@contextmanager
def traced_as_in_eager() -> Iterator[None]:
    with sizes_rounded_by(_rounded), autocast_restored(), packed_batches_uncounted(), _AsInEager():
        yield
