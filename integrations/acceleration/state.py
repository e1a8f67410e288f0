"""Keeps the tensors that a `forward` writes in the module, where all its variants find them."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from ...compiler.compiled import CompiledFunction
from ...compiler.frontend.state.carrying import buffer_name
from ...compiler.frontend.state.slots import Slot, slots_of
from ...errors import CompileError
from ...runtime.call.arrays import from_torch, to_torch


class SharedState:
    def __init__(self, function: CompiledFunction, module: torch.nn.Module) -> None:
        """`function` was compiled from a wrapper, which holds a copy of `module` as `model`."""
        self._places: list[tuple[np.ndarray, list[Slot]]] = []
        memories = function.state_memory()
        slots = slots_of(module) if memories else {}
        by_name = {buffer_name(f"model.{path}"): slot for path, slot in slots.items()}
        for name, memory in memories.items():
            if (slot := by_name.get(buffer_name(name))) is None:
                raise CompileError(
                    f"The model writes to {name}, which is no attribute of it.\n"
                    "Make it a buffer, or use stepwell.compile, whose function keeps such state."
                )
            self._places.append((memory, [x for x in slots.values() if x.value is slot.value]))

    def __bool__(self) -> bool:
        return bool(self._places)

    def tensors(self) -> list[torch.Tensor]:
        return [slots[0].get() for _, slots in self._places]

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Copy the module's state into the function for one call, and back afterwards.

        The module gets new tensors, since the old ones may be the user's own.
        """
        places = []
        for memory, slots in self._places:
            old = from_torch(slots[0].get())
            places.append((array := np.ndarray(old.shape, old.dtype, memory), slots))
            array[...] = old
        yield
        for array, slots in places:
            new = to_torch(array.copy())
            if isinstance(parameter := slots[0].get(), torch.nn.Parameter):
                parameter.data, new = new, parameter
            for slot in slots:
                slot.put(new)
