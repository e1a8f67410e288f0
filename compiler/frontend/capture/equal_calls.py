"""Speeds up tracing by reusing the fake result of an earlier, equal operator call.

Every layer's Python still runs and every call gets its node, so layers that differ are not mixed
up. Only the shapes and strides of the results, which take milliseconds if they are dynamic, are
taken from the first call.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import (
    disable_proxy_modes_tracing,
    fetch_sym_proxy,
    get_proxy_slot,
)
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from ..fx.calls import SYMBOLIC, map_values
from ..fx.layouts import key_of, layout_of, settings
from ..torch_compat import (
    FakeTensor,
    calls_recorded_by,
    fake_alias,
    fake_view,
    is_transformed,
    memory_id,
    record_result,
    schema_of,
    without_torch_functions,
)


@dataclass(frozen=True)
class _Result:
    example: FakeTensor
    operand: int | None
    """The index of the operand whose storage the result shares, if any."""
    is_operand: bool
    length: Any
    """The length of the result's storage in elements, if that storage is new."""

    def made_for(self, operands: Sequence[FakeTensor]) -> FakeTensor:
        base = None if self.operand is None else operands[self.operand]
        return (
            base
            if base is not None and self.is_operand
            else fake_view(self.example, base, self.length)
        )


class _Unusual(Exception):
    """Raised for a call that cannot be cached: it depends on more than its operands' layouts."""


def equal_calls_traced_once() -> AbstractContextManager[None]:
    known: dict[Hashable, Any] = {}

    def record(as_usual: Callable[[], Any], tracer: Any, operator: Any, *arguments: Any) -> Any:
        operands: list[FakeTensor] = []

        def of_tensor(tensor: Any) -> Hashable:
            if not _is_plain(tensor, tracer):
                raise _Unusual
            operands.append(tensor)
            # A kernel can tell whether two operands are one tensor, or share memory.
            alike = next(n for n, x in enumerate(operands) if memory_id(x) == memory_id(tensor))
            return layout_of(tensor), tensor.requires_grad, alike, operands[alike] is tensor

        try:
            if operator.namespace != "aten" or schema_of(operator).is_mutable:
                raise _Unusual
            if torch.is_grad_enabled() or is_transformed():
                raise _Unusual
            with without_torch_functions():
                key = tracer, operator, key_of(arguments, of_tensor), settings()
        except _Unusual:
            key = None
        if key is not None and known.get(key) is not None:
            with without_torch_functions():
                return _repeat(tracer, operator, arguments, operands, known[key])
        result = as_usual()
        if key is not None and key not in known:
            with disable_proxy_modes_tracing(), without_torch_functions():
                known[key] = _describe(result, operands, tracer)
        return result

    return calls_recorded_by(record)


def _is_plain(tensor: Any, tracer: Any) -> bool:
    """Whether this is a traced fake tensor, not a small constant whose value the tracer keeps."""
    slot: Any = type(tensor) is FakeTensor and get_proxy_slot(tensor, tracer, None)
    return bool(slot) and slot.constant is None and tensor.constant is None


def _describe(result: Any, operands: Sequence[FakeTensor], tracer: Any) -> Any:
    """Describes a call's result for reuse, or returns None if a later call cannot reuse it."""
    described, memories = list[_Result](), list(map(memory_id, operands))
    for x in result if type(result) in (list, tuple) else [result]:
        if not _is_plain(x, tracer) or x.layout is not torch.strided or x.is_nested:
            return None
        if x.is_complex() or x.is_neg() or has_free_unbacked_symbols(x):
            return None
        if (memory := memory_id(x)) in memories[: len(operands)]:
            n = next((n for n, y in enumerate(operands) if y is x), memories.index(memory))
            if x.dtype != operands[n].dtype or (x.requires_grad and x is not operands[n]):
                return None
            described.append(_Result(fake_alias(x), n, x is operands[n], None))
        elif memory in memories or x.requires_grad:
            return None
        else:
            memories.append(memory)
            length = x.untyped_storage().nbytes() // x.itemsize
            described.append(_Result(fake_alias(x), None, False, length))
    return type(result)(described) if type(result) in (list, tuple) else described[0]


def _repeat(
    tracer: Any, operator: Any, arguments: Any, operands: Sequence[FakeTensor], described: Any
) -> Any:
    def proxy_of(x: Any) -> Any:
        if isinstance(x, SYMBOLIC):
            return fetch_sym_proxy(tracer)(x)
        return get_proxy_slot(x, tracer).proxy if isinstance(x, FakeTensor) else x

    args, kwargs = map_values(arguments, proxy_of)
    name = operator.overloadpacket.__name__
    proxy = tracer.create_proxy("call_function", operator, args, kwargs, name)
    with disable_proxy_modes_tracing():
        if isinstance(described, _Result):
            record_result(tracer, result := described.made_for(operands), proxy)
            return result
        results = type(described)(x.made_for(operands) for x in described)
        proxy.node.meta["val"] = type(results)(map(fake_alias, results))
        for n, result in enumerate(results):
            record_result(tracer, result, proxy[n])
    return results
