"""Refuses a model whose result depends on the sizes of its earlier calls.

A trace shows that a table which one call leaves behind serves the next call of the same size. A
table that grows serves a smaller size only if it starts alike at every length, as `arange(n)` does
and `arange(n) / n` does not. So the model runs in PyTorch with and without an earlier call of
another size. The operands that meet its inputs are compared, since results can hide a difference.
"""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any
from weakref import WeakSet

import torch

from ....errors import CompileError
from ..capture.captured import Captured
from ..capture.examples import Examples, own_copy
from ..capture.records import as_instances, as_records
from ..comparison.eager import running_eagerly
from ..fx.locations import list_places
from ..fx.storage import written_state
from ..state.slots import slots_of
from ..torch_compat import TorchDispatchMode, pytree

# The first of these that the model takes is used.
_STEPS = 8, 1, -1, -8
_MOST_PATHS_LISTED = 3


def require_no_history(captured: Captured) -> None:
    given = captured.given
    if given is None or not captured.state.harmless:
        return
    for other in (given.longer(steps) for steps in _STEPS):
        if _shapes(other) == _shapes(given):
            continue
        try:
            fresh = [_operands(captured, [x]) for x in (given, other)]
        except Exception:
            continue
        for expected, calls in zip(fresh, ([other, given], [given, other]), strict=True):
            try:
                torch.testing.assert_close(_operands(captured, calls), expected, equal_nan=True)
            except Exception as error:
                places = list_places(sorted(captured.state.harmless), _MOST_PATHS_LISTED)
                raise CompileError(
                    f"A call of the model changes {places}, and a later call of another size "
                    "depends on that.\nCompute it from each call's own sizes, or compile for "
                    "fixed sizes."
                ) from error
        return


def _shapes(examples: Examples) -> list[torch.Size]:
    return [x.shape for x in examples.leaves if torch.is_tensor(x)]


def _operands(captured: Captured, calls: Sequence[Examples]) -> list[Any]:
    """Runs the calls, and returns the last one's operands that depend on no input or state."""
    with running_eagerly(captured) as model:
        copies = [pytree.tree_map(own_copy, x.arguments) for x in calls]
        *earlier, (args, kwargs) = map(as_instances, copies)
        for arguments in earlier:
            model(*arguments[0], **arguments[1])
        with _Operands([copies[-1], *_carried(captured, model)], model) as operands:
            result = model(*args, **kwargs)
        operands.note(as_records(result))
    return operands.found


def _carried(captured: Captured, model: torch.nn.Module) -> Iterator[torch.Tensor]:
    state, slots = captured.state, slots_of(model)
    yield from (slots[path].value for path in state.assigned | state.written)
    for name in written_state(captured.program) - state.buffers.keys():
        yield attrgetter(name)(model)


class _Operands(TorchDispatchMode):
    """Collects the non-varying operands of each operator that reads a `varying` tensor."""

    def __init__(self, varying: Any, model: torch.nn.Module) -> None:
        super().__init__()
        self._varying = WeakSet(_memory_of(varying))
        self._weights = WeakSet(_memory_of(list(model.parameters())))
        self.found: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_varying := any(x in self._varying for x in _memory_of((args, kwargs))):
            self.note((args, kwargs))
        result = func(*args, **(kwargs or {}))
        if is_varying:
            self._varying.update(_memory_of(result))
        return result.zero_() if "empty" in func.__name__ else result

    def note(self, values: Any) -> None:
        for value in pytree.tree_leaves(values):
            if isinstance(value, int | float):
                self.found.append(float(value))
            elif any(x not in self._varying and x not in self._weights for x in _memory_of(value)):
                self.found.append(value.clone())


def _memory_of(values: Any) -> list[torch.UntypedStorage]:
    tensors = filter(torch.is_tensor, pytree.tree_leaves(values))
    return [x.untyped_storage() for x in tensors if x.layout is torch.strided]
