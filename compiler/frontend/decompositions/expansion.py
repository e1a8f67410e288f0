"""Runs one call on fake tensors, and records the core operators that it comes down to.

The record says which results are views and what is written, but not to whose memory. So it serves
every later call with equal operands.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..fx.calls import SYMBOLIC, map_values, written_arguments
from ..fx.layouts import hints_of
from ..torch_compat import (
    FakeTensor,
    FakeTensorMode,
    TorchDispatchMode,
    fake_alias,
    is_composite,
    new_values,
    pytree,
    schema_of,
    with_symbolic_kernels,
    without_modes,
)
from .table import WHOLE, aten


@dataclass(frozen=True)
class Ref:
    """The n-th tensor of an expansion. The operands come first."""

    n: int


class Kind(Enum):
    CALL = auto()
    VIEW = auto()
    """A call whose results share the memory of its first argument."""
    FRESH = auto()
    """A copy of the argument's values, in memory of its own."""
    CONSTANT = auto()
    WRITE = auto()
    """The first argument gets the values of the second."""
    REBIND = auto()
    """The first argument becomes the second, as after `squeeze_`."""


@dataclass(frozen=True)
class Step:
    kind: Kind
    operator: Any
    args: Any
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    example: Any = None
    """The fake result. Its tensors get the next `Ref` numbers."""
    symbols: Sequence[Any] = ()
    """The symbols of the data-dependent numbers that this step defines."""


class Recorder(TorchDispatchMode):
    def __init__(
        self, table: Mapping[Any, Callable[..., Any]], mode: FakeTensorMode, operands: Sequence[Any]
    ) -> None:
        super().__init__()
        self.steps: list[Step] = []
        assert mode.shape_env is not None
        self._table, self._mode, self._sizes = table, mode, mode.shape_env
        self._tensors: list[torch.Tensor] = []  # which keeps their ids in use
        self._refs: dict[int, Ref] = {}
        self._asserted = set(map(id, self._assertions()))
        self._owners: list[int] = []
        """For each tensor, the number of the tensor that owns its memory."""
        self._operands = len(operands)
        for operand in operands:
            self._number(operand)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not FakeTensor and kind is not torch.Tensor for kind in types):
            return NotImplemented  # the subclass calls operators on the tensors that it wraps
        with with_symbolic_kernels():
            return self._dispatch(func, args, kwargs or {})

    def _dispatch(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator in _QUESTIONS:
            return operator(*args, **kwargs)
        if torch.Tag.inplace_view in operator.tags:
            return self._change_layout(operator, args, kwargs)
        if operator in self._table:
            with self:
                result = self._table[operator](*args, **kwargs)
            if result is not NotImplemented:
                may_alias = operator.is_view or is_composite(operator)
                return result if may_alias else pytree.tree_map_only(FakeTensor, self.fresh, result)
        if is_composite(operator) and operator not in WHOLE:
            with self:
                return operator.decompose(*args, **kwargs)
        if written := written_arguments(operator, args, kwargs):
            return self._write(operator, args, kwargs, written)
        if operator is aten.lift_fresh.default:
            return self._call(aten.clone.default, args, kwargs)
        return self._call(operator, args, kwargs)

    def refs(self, value: Any) -> Any:
        return map_values(value, lambda x: self._ref(x) if torch.is_tensor(x) else x)

    def fresh(self, tensor: Any, layout: Any = None) -> FakeTensor:
        result = fake_alias(tensor if layout is None else layout)
        self._add(Step(Kind.FRESH, None, (self._ref(tensor),)), result)
        return result

    def with_strides_of(self, result: Any, traced: Any) -> Any:
        """Gives `result` the strides that export traced, which later views rely on.

        A decomposition may choose other strides than its operator.
        """
        if isinstance(result, list | tuple) and isinstance(traced, list | tuple):
            pairs = zip(result, traced, strict=True)
            return [x if self._is_view(x) else self.with_strides_of(x, y) for x, y in pairs]
        if type(result) is not FakeTensor or type(traced) is not FakeTensor:
            return result
        if self._owners[self._ref(result).n] < self._operands or result.layout is not torch.strided:
            return result
        if result.ndim != traced.ndim or hints_of(result.stride()) == hints_of(traced.stride()):
            return result
        return self.fresh(result, result.new_empty_strided(result.shape, traced.stride()))

    def _is_view(self, result: Any) -> bool:
        return type(result) is FakeTensor and self._owners[n := self._ref(result).n] != n

    def assert_what_is_new(self, unknown: Sequence[Any] = ()) -> None:
        """Adds a step that asserts each new assumption about data-dependent numbers.

        These come from `torch._check` and from operators. Those about `unknown` symbols are put
        off.
        """
        for assertion in self._assertions():
            if id(assertion) not in self._asserted and assertion.expr.free_symbols.isdisjoint(
                unknown
            ):
                self._asserted.add(id(assertion))
                holds = self._sizes.create_symboolnode(assertion.expr)
                self.steps.append(Step(Kind.CALL, aten._assert_scalar.default, (holds, "")))

    def _assertions(self) -> list[Any]:
        return [x for listed in self._sizes.deferred_runtime_asserts.values() for x in listed]

    def _call(self, operator: Any, args: Any, kwargs: Any) -> Any:
        operands, pending = self.refs((args, kwargs)), self._sizes.pending_fresh_unbacked_symbols
        pending.clear()
        result = operator(*args, **kwargs)
        self.assert_what_is_new(unknown=(symbols := list(pending)))
        kind = Kind.VIEW if operator.is_view else Kind.CALL
        if symbols or not isinstance(result, SYMBOLIC | int | float) or _reads_data(operator):
            # A kernel may return its operand, which has a number already.
            result = pytree.tree_map_only(FakeTensor, self._unnumbered, result)
            self._add(Step(kind, operator, *operands, symbols=symbols), result)
        self.assert_what_is_new()
        pending.clear()
        return result

    def _unnumbered(self, tensor: FakeTensor) -> FakeTensor:
        return fake_alias(tensor) if id(tensor) in self._refs else tensor

    def _write(self, operator: Any, args: Any, kwargs: Any, written: list[Any]) -> Any:
        with self:
            values, returned = new_values(operator, (args, kwargs), written)
        for target, value in zip(written, values, strict=True):
            if str(target.shape) != str(value.shape) and _is_out(operator):
                self._rebind(target, self.fresh(value))
            else:
                self.steps.append(Step(Kind.WRITE, operator, self.refs((target, value))))
            target.nonzero_memo = target.item_memo = target.unique_memo = None
        return returned

    def _change_layout(self, operator: Any, args: Any, kwargs: Any) -> Any:
        tensor, name = args[0], operator.overloadpacket.__name__.removesuffix("_")
        with self:
            changed = (_LAYOUTS.get(name) or getattr(aten, name))(*args, **kwargs)
        self._rebind(tensor, changed)
        return tensor

    def _rebind(self, tensor: FakeTensor, other: FakeTensor) -> None:
        self.steps.append(Step(Kind.REBIND, None, self.refs((tensor, other))))
        with without_modes():
            tensor.data = other

    def _add(self, step: Step, result: Any) -> None:
        example = pytree.tree_map_only(FakeTensor, fake_alias, result)
        self.steps.append(replace(step, example=example))
        for tensor in filter(torch.is_tensor, pytree.tree_leaves(result)):
            self._number(tensor, step.args[0] if step.kind is Kind.VIEW else None)

    def _number(self, tensor: torch.Tensor, base: Ref | None = None) -> None:
        self._owners.append(len(self._tensors) if base is None else self._owners[base.n])
        self._refs[id(tensor)] = Ref(len(self._tensors))
        self._tensors.append(tensor)

    def _ref(self, tensor: Any) -> Ref:
        """The tensor's `Ref`. One that no step made, like `torch.tensor([1, 2])`, is a constant."""
        if id(tensor) not in self._refs:
            if isinstance(tensor, FakeTensor):
                raise NotImplementedError("an operator has made a tensor out of sight")
            with without_modes():
                example = self._mode.from_tensor(tensor, static_shapes=True)
            self.steps.append(Step(Kind.CONSTANT, None, (tensor,), example=example))
            self._number(tensor)
        return self._refs[id(tensor)]


def _reads_data(operator: Any) -> bool:
    return torch.Tag.data_dependent_output in operator.tags


def _is_out(operator: Any) -> bool:
    return any(parameter.is_out for parameter in schema_of(operator).arguments)


def _resized(tensor: FakeTensor, size: Sequence[int], memory_format: Any = None) -> Any:
    """The result of `resize_`: a view if it fits the storage, or else a tensor in new storage."""
    dense = tensor.new_empty(size)
    end = (tensor.storage_offset() + dense.numel()) * tensor.itemsize
    if statically_known_true(end <= tensor.untyped_storage().nbytes()):
        return tensor.as_strided(size, dense.stride())
    return aten.resize(tensor, size)


def _set(tensor: FakeTensor, source: Any, *layout: Any) -> Any:
    if not torch.is_tensor(source) or layout:
        raise NotImplementedError("set_ can be followed only if it is given a whole tensor")
    return aten.alias(source)


_LAYOUTS: dict[str, Callable[..., Any]] = {
    "resize": _resized,
    "resize_as": lambda tensor, other, **_: _resized(tensor, other.shape),
    "set": _set,
}
# These compute nothing.
_QUESTIONS = {
    torch.ops.prim.device.default,
    aten._assert_tensor_metadata.default,
    *(aten.size.default, aten.stride.default, aten.sym_size.default, aten.sym_stride.default),
}
