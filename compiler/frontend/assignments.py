"""Turns `self.total = self.total + x` into a write to the buffer, while the model is traced.

Export follows such assignments only on the outermost module, and loses the buffer's old value if
that is returned. It drops assignments to other tensor attributes without a trace.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.nn.modules.module import _global_buffer_registration_hooks as _registration_hooks
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.nn.parameter import is_lazy
from torch.utils import _pytree as pytree

from ...errors import CompileError

_CONVERSIONS = {"aten.to", "aten._to_copy", "aten.type_as", "aten.detach", "aten.alias"}


@dataclass(frozen=True)
class _Slot:
    """A place in the model that holds a tensor, and the tensor that it held before the call."""

    path: str
    table: dict[str, Any]
    key: str
    old: torch.Tensor
    storage: torch.UntypedStorage
    is_registered: bool

    @property
    def new(self) -> Any:
        return self.table.get(self.key)

    @property
    def has_new_data(self) -> bool:
        return self.old.untyped_storage() is not self.storage

    @property
    def can_be_written(self) -> bool:
        if not self.is_registered or not isinstance(new := self.new, torch.Tensor):
            return False
        is_static = all(isinstance(extent, int) for extent in new.shape)
        return is_static and (new.shape, new.dtype) == (self.old.shape, self.old.dtype)


class Assignments:
    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._slots: list[_Slot] = []
        self._inputs: list[_Slot] = []
        self._depth = 0
        self._lost: list[_Slot] = []

    @contextmanager
    def as_writes(self) -> Iterator[None]:
        with ExitStack() as self._cleanup:
            for hook in (
                register_module_buffer_registration_hook(self._on_assignment),
                self._model.register_forward_pre_hook(self._before, prepend=True, with_kwargs=True),
                self._model.register_forward_hook(self._after),
            ):
                self._cleanup.enter_context(hook)
            self._hooks_before_export = set(_registration_hooks)
            yield

    def refuse_lost(self, program: ExportedProgram) -> None:
        """An assignment that is no write matters if the next call would read what it assigned."""
        read = {node.name for node in program.graph.find_nodes(op="placeholder") if node.users}
        targets = {s.target for s in program.graph_signature.input_specs if s.arg.name in read}
        constants = [tensor for name, tensor in program.constants.items() if name in targets]
        for slot in self._lost:
            if slot.path in targets or any(slot.old is tensor for tensor in constants):
                raise CompileError(
                    f"The model reads {slot.path} and assigns to it, which would not carry over to "
                    "the next call.\nMake it a buffer of the model or of a submodule, keep its "
                    "shape and its dtype, and assign to the buffer itself and not to its .data."
                )

    def _before(self, model: torch.nn.Module, args: Any, kwargs: Any) -> None:
        self._depth += 1
        if self._depth == 1:
            inputs = {str(n): leaf for n, leaf in enumerate(pytree.tree_leaves((args, kwargs)))}
            self._slots = list(_slots(self._model))
            self._inputs = list(_slots_in(inputs, "", is_registered=False))
            for exports_own in set(_registration_hooks) - self._hooks_before_export:
                del _registration_hooks[exports_own]

    def _on_assignment(self, module: torch.nn.Module, key: str, new: Any) -> None:
        """Export neither follows nor restores the buffers of a module outside the model."""
        if is_fake(new) and key in module._buffers and module not in self._model.modules():
            self._cleanup.callback(module._buffers.update, {key: module._buffers[key]})
            slots = _slots_in(module._buffers, type(module).__name__, is_registered=False)
            self._lost += [slot for slot in slots if slot.key == key]

    def _after(self, model: torch.nn.Module, args: Any, result: Any) -> Any:
        self._depth -= 1
        if self._depth:
            return None
        if any(slot.has_new_data for slot in self._inputs):
            raise ValueError("an assignment to the .data of an input cannot be followed; use copy_")
        self._lost += [slot for slot in self._slots if slot.has_new_data]
        changed = [slot for slot in self._slots if not _is_converted(slot.new, slot.old)]
        written = [slot for slot in changed if slot.can_be_written]
        self._lost += [slot for slot in changed if not slot.can_be_written]
        if not written:
            return None

        def kept(tensor: torch.Tensor) -> torch.Tensor:
            in_danger = any(tensor.untyped_storage() is slot.storage for slot in written)
            return tensor.clone() if in_danger else tensor

        values = [kept(slot.new) for slot in written]
        result = pytree.tree_map_only(torch.Tensor, kept, result)
        for slot, value in zip(written, values, strict=True):
            slot.table[slot.key] = slot.old.copy_(value)
        return result


def _slots(model: torch.nn.Module) -> Iterator[_Slot]:
    for prefix, module in model.named_modules():
        for table in (module._buffers, module._parameters, vars(module)):
            yield from _slots_in(table, prefix, is_registered=table is not vars(module))


def _slots_in(table: dict[str, Any], prefix: str, is_registered: bool) -> Iterator[_Slot]:
    for key, value in table.items():
        if isinstance(value, torch.Tensor) and value.layout is torch.strided and not is_lazy(value):
            path = f"{prefix}.{key}".lstrip(".")
            yield _Slot(path, table, key, value, value.untyped_storage(), is_registered)


def _is_converted(new: Any, old: torch.Tensor) -> bool:
    """Whether `new` is `old`, or as in `self.mask = self.mask.to(x)`, the same again next time."""
    mode = get_proxy_mode()
    if new is old or mode is None or not isinstance(new, torch.Tensor):
        return new is old

    def origin(tensor: torch.Tensor) -> object:
        traced: Any = get_proxy_slot(tensor, mode.tracer, None)
        node = traced and traced.proxy.node
        while node and str(getattr(node.target, "overloadpacket", "")) in _CONVERSIONS:
            node = node.args[0]
        is_constant = node and node.op == "get_attr"
        return getattr(mode.tracer.root, node.target, node) if is_constant else node or tensor

    return origin(new) is origin(old)
