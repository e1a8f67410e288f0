"""Wraps the traced call of a model, and turns each change to its state into a write to a buffer.

Export follows only the buffers of the outermost module, and drops all other changes without a word.
So a first trace finds the tensors that change, wherever the model keeps them, and the next trace
has a buffer for each. Any other change must be one that no later call depends on.
"""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from ....errors import CompileError
from ....runtime.call.arrays import has_own_operators
from ..capture.faithful import traced_as_in_eager
from ..capture.records import as_instances, as_records
from ..capture.subclasses import stand_in, subclasses_followed, without_stand_ins
from ..fx.storage import SHARES_MEMORY, overlap
from ..torch_compat import (
    buffer_registration_hooks,
    has_own_dispatch,
    is_fake,
    pytree,
    take_over_calls,
    tensor_tables,
)
from .borrowing import Borrower
from .changes import changed_paths, outermost, random_state, summarise
from .later_calls import LaterCalls, refusal
from .outside import Outside
from .recording import Recording
from .slots import Slot, slots_of
from .tensors import fits, place_of


@dataclass(frozen=True)
class State:
    """What the traces so far have found out about a model's state, by its paths."""

    assigned: frozenset[str] = frozenset()
    """The paths of the non-buffer tensors that a call replaces."""
    written: frozenset[str] = frozenset()
    """The paths of the non-buffer tensors that a call changes in place."""
    harmless: frozenset[str] | None = None
    """The paths of the other changes, once it is proved that no later call depends on them."""
    buffers: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The path for each buffer that was added."""


class TraceAgain(BaseException):
    """Restarts a trace that has learnt more about the state. No `except Exception` may catch it."""

    def __init__(self, state: State) -> None:
        self.state = state


class CarriedState:
    """Intercepts the calls of `model`, a copy, to turn its changes of state into buffer writes."""

    def __init__(
        self,
        model: torch.nn.Module,
        outside: Outside,
        borrower: Borrower,
        state: State,
        on_inputs: Callable[[list[Any]], None],
    ) -> None:
        """`on_inputs` gets the leaves of the traced arguments, before the model does."""
        self._model, self._on_inputs = model, on_inputs
        self._outside, self._borrower = outside, borrower
        self.state = replace(state, buffers=self._add_buffers(state))
        tables = {id(table) for module in model.modules() for table in tensor_tables(module)}
        slots = self._slots().items()
        own = {x: slot.value for x, slot in slots if id(slot.holder) in tables}
        self._registered = {x: tensor for x, tensor in own.items() if tensor is not None}
        """The real parameters and buffers, which export replaces with its own."""
        subclassed = ((x, real) for x, real in own.items() if has_own_operators(type(real)))
        # Export itself keeps the class of a tensor that wraps others.
        self._subclassed = {x: real for x, real in subclassed if not has_own_dispatch(type(real))}
        self._hooks_before_export, self._is_running = set(buffer_registration_hooks()), False
        self._forward = take_over_calls(model, self._traced_call)

    def _slots(self) -> dict[str, Slot]:
        return slots_of(self._model, self._outside.shared)

    def _all_slots(self) -> dict[str, Slot]:
        own = self._slots()
        return own | {x + "'" * (x in own): slot for x, slot in self._outside.slots().items()}

    def _add_buffers(self, state: State) -> dict[str, str]:
        """Adds a buffer for each tensor that a call changes, and returns the path for each buffer.

        The slots of one tensor share a buffer, unless a call assigns to them.
        """
        slots = self._slots() if state.assigned or state.written else {}
        buffers, clones = dict[str, str](), dict[Hashable, torch.Tensor]()
        _, own_buffers = tensor_tables(self._model)
        for path in sorted(state.assigned | state.written):
            key = path if path in state.assigned else id(slots[path].value)
            if key not in clones:
                name = buffer_name(path)
                while hasattr(self._model, name):
                    name += "_"
                own_buffers[name] = clones[key] = slots[path].value.detach().clone()
                buffers[name] = path
            slots[path].put(clones[key])
        return buffers

    def _traced_call(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_running:  # the model calls itself
            return self._forward(*args, **kwargs)
        self._is_running = True
        self._on_inputs(pytree.tree_leaves((args, kwargs)))
        for exports_own in set(buffer_registration_hooks()) - self._hooks_before_export:
            del buffer_registration_hooks()[exports_own]
        slots = self._slots()
        for path, real in self._subclassed.items():
            own = stand_in(slots[path].value, type(real))
            vars(own).update(vars(real))
            slots[path].put(own)
        names = {id(real): path for path, real in self._registered.items()}
        for slot in slots.values():  # export has replaced only the registered names of a tensor
            if id(slot.value) in names:
                slot.put(slots[names[id(slot.value)]].get())
        try:
            return self._first_call((args, kwargs))
        finally:
            for slot in (slots[path] for path in self._registered):
                slot.put(slot.value)  # export expects to find its own tensors there

    def _first_call(self, arguments: Any) -> Any:
        recording, before, outside = Recording(), self._slots(), self._outside.slots()
        summaries, elsewhere = _summarise(before), _summarise(outside)
        drawn, inputs = random_state(), pytree.tree_leaves(arguments)
        old_inputs = [place_of(x) for x in inputs if isinstance(x, torch.Tensor)]
        later_calls = LaterCalls(recording, self._call, self._all_slots, arguments)
        try:
            result = self._call(arguments, before)
        finally:
            foreign = changed_paths(elsewhere, _summarise(now := self._outside.slots()))
            self._borrower.note_changed(now[x] for x in foreign if x in now)
        new_inputs = [place_of(x) for x in inputs if isinstance(x, torch.Tensor)]
        if [x[:1] for x in new_inputs] != [x[:1] for x in old_inputs]:
            raise ValueError("an assignment to the .data of an input cannot be followed; use copy_")

        after = self._slots()
        changed = changed_paths(summaries, _summarise(after))
        replaced = {
            x
            for x in changed
            if x in before and x in after and fits(before[x].value, after[x].value)
        }
        if lost := [x for x in replaced if before[x].value is after[x].value]:
            raise CompileError(
                f"The model assigns to {lost[0]}.data, which would not carry over to the next "
                "call.\nAssign to the tensor itself, or use copy_."
            )
        if arrays := _arrays_among(recording.arrays_written(), outside | before):
            raise refusal(arrays)
        read = recording.constants_read(result)
        is_read = any(id(before[x].value) in read or is_fake(before[x].value) for x in replaced)
        written = self._paths_of(recording.constants_written(), before, outside)
        if is_read or not written <= self.state.written:
            assigned = self.state.assigned | (replaced if is_read else set())
            raise TraceAgain(State(assigned, self.state.written | written))

        others = [x for x in changed if x not in replaced] + foreign
        others += ["a random generator"] * (random_state() != drawn)
        if others and self.state.harmless is None:
            later_calls.require_same(result, others)
            harmless = frozenset(outermost([*changed, *others]))
            raise TraceAgain(replace(self.state, harmless=harmless))
        if self.state.harmless is None:
            self.state = replace(self.state, harmless=frozenset(replaced))
        return result

    def _call(self, arguments: Any, before: Mapping[str, Slot] | None = None) -> Any:
        """Calls the model, and then copies what it has assigned into the buffers."""
        before = before or self._slots()
        with traced_as_in_eager(), subclasses_followed() if self._subclassed else nullcontext():
            args, kwargs = as_instances(arguments)
            result = as_records(self._forward(*args, **kwargs))
        result = without_stand_ins(result) if self._subclassed else result
        after = self._slots()
        carried = (x for x in (*self._registered, *sorted(self.state.assigned)) if x in before)
        pairs = [(before[x], after[x]) for x in carried if x in after]
        pairs = [
            (old, new)
            for old, new in pairs
            if new.value is not old.value and fits(old.value, new.value)
        ]
        moved = [(old, new) for old, new in pairs if place_of(new.value) != place_of(old.value)]
        overwritten = {place_of(old.value)[0] for old, _ in moved}

        def kept(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.clone() if place_of(tensor)[0] in overwritten else tensor

        values = [kept(without_stand_ins(new.value)) for _, new in moved]
        result = pytree.tree_map_only(torch.Tensor, kept, result) if moved else result
        for (old, _), value in zip(moved, values, strict=True):
            without_stand_ins(old.value).copy_(value)
        for old, new in pairs:
            new.put(old.value)
        return result

    def _paths_of(
        self, written: Iterable[torch.Tensor], own: Mapping[str, Slot], outside: Mapping[str, Slot]
    ) -> frozenset[str]:
        paths: set[str] = set()
        for tensor in {id(tensor): tensor for tensor in written}.values():
            if foreign := _overlapping(tensor, outside):
                raise refusal(foreign)
            if len({id(own[path].value) for path in _overlapping(tensor, own)}) > 1:
                raise CompileError(SHARES_MEMORY)
            paths.update(_overlapping(tensor, own))
        return frozenset(paths)


def buffer_name(path: str) -> str:
    """Spells `rnn.state[0]` as `rnn_state_0`."""
    return re.sub(r"\W+", "_", path).strip("_")


def _overlapping(tensor: torch.Tensor, slots: Mapping[str, Slot]) -> list[str]:
    others = {x: slot.value for x, slot in slots.items() if isinstance(slot.value, torch.Tensor)}
    return [path for path, other in others.items() if overlap(tensor, other)]


def _arrays_among(views: Sequence[np.ndarray], slots: Mapping[str, Slot]) -> list[str]:
    arrays = {x: slot.value for x, slot in slots.items() if isinstance(slot.value, np.ndarray)}
    return [x for x in arrays if any(np.may_share_memory(view, arrays[x]) for view in views)]


def _summarise(slots: Mapping[str, Slot]) -> dict[str, Hashable]:
    return summarise(slots, place_of)
