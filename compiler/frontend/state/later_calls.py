"""Proves that the Python state which a call changes has no effect on the calls after it.

The model is traced again and again, in the same graph, until its state repeats. Each of those calls
has to compute what the first did, from its own inputs. A table that the first call leaves behind
passes, and a `None` that becomes a hidden state does not. What goes on changing is replaced by an
`Unknown`, so that a counter is caught even if it would matter only after a thousand calls.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from ....errors import CompileError
from ..fx.calls import SYMBOLIC
from ..fx.locations import list_places
from ..fx.numbering import Numbering
from ..torch_compat import pytree
from .changes import changed_paths, outermost, summarise
from .recording import Recording
from .slots import Slot
from .unknown import Unknown

_MOST_CALLS, _MOST_PATHS_LISTED = 16, 3
# A tensor that only an earlier call could have computed.
_STALE = "stale"


def refusal(paths: Iterable[str]) -> CompileError:
    places = list_places(outermost(paths), _MOST_PATHS_LISTED)
    return CompileError(
        f"A call of the model changes {places}, and a later call may depend on that. Only a "
        "tensor that the model holds can carry over, and it must keep its shape and its dtype.\n"
        "Create such a tensor before compiling, or pass the state in and return it. Draw random "
        "numbers with PyTorch, or pass them in."
    )


class LaterCalls:
    def __init__(
        self,
        recording: Recording,
        call: Callable[[Any], Any],
        slots: Callable[[], Mapping[str, Slot]],
        arguments: Any,
    ) -> None:
        """Create this before the first call, which may write to its arguments."""
        self._recording, self._call, self._slots = recording, call, slots
        self._arguments, self._numbering = arguments, Numbering(recording.constant_of)
        self._first_inputs, self._done = self._places(arguments), 0
        self._answers: list[bool] = []
        self._asked = 0

    def require_same(self, first_result: Any, changed: Sequence[str]) -> None:
        expected, restless = self._outcome(self._first_inputs, first_result), self._stored_sizes()
        self._forget(restless)
        state, repeated = self._state(), list[dict[str, Hashable]]()
        for _ in range(_MOST_CALLS):
            try:
                inputs = pytree.tree_map_only(torch.Tensor, torch.clone, self._arguments)
                outcome = self._outcome(self._places(inputs), self._call(inputs))
            except Exception as error:
                raise refusal(restless or changed) from error
            if outcome != expected:
                raise refusal(restless or changed)
            following = self._state()
            restless |= self._still_changing(state, following)
            self._forget(restless)
            if self._has_taken_every_branch():
                repeated.append(state)
                if self._state() in repeated:
                    return
            state = self._state()
        raise refusal(restless or changed)

    def _stored_sizes(self) -> set[str]:
        """The paths at which the model has stored a dynamic size or shape.

        The next call may have other sizes, though here it has the same symbols.
        """
        slots = self._slots()
        sizes = {x: slot for x, slot in slots.items() if isinstance(slot.value, SYMBOLIC)}
        shapes = {id(x.parent) for x in sizes.values() if isinstance(x.holder, torch.Size)}
        return set(outermost(x for x in slots if x in sizes or id(slots[x]) in shapes))

    def _places(self, arguments: Any) -> dict[Node, int]:
        given = map(self._recording.node_of, pytree.tree_leaves(arguments))
        return {node: n for n, node in enumerate(given) if isinstance(node, Node)}

    def _outcome(self, inputs: Mapping[Node, int], result: Any) -> Hashable:
        """A key for what a call returns and writes. It also marks the call's values as stale."""
        numbering, nodes = self._numbering, list(self._recording.graph.nodes)
        new, self._done = nodes[self._done :], len(nodes)
        writes = numbering.add_call(new, inputs)
        leaves, structure = pytree.tree_flatten(result)
        results = [self._value(leaf) for leaf in leaves]
        numbering.end_call(_STALE)
        return str(structure), tuple(results), writes

    def _value(self, value: Any) -> Hashable:
        found = self._recording.node_of(value)
        return self._numbering.value(found)

    def _state(self) -> dict[str, Hashable]:
        def of_tensor(tensor: torch.Tensor) -> Hashable:
            is_traced = isinstance(self._recording.node_of(tensor), Node)
            return (str(tensor.shape), self._value(tensor)) if is_traced else id(tensor)

        summaries = summarise(slots := self._slots(), of_tensor)
        return summaries | {x: "unknown" for x in slots if isinstance(slots[x].value, Unknown)}

    def _still_changing(
        self, before: Mapping[str, Hashable], after: Mapping[str, Hashable]
    ) -> set[str]:
        """The outermost paths that differ between two states. A growing container is one path."""
        slots = self._slots()
        paths = {id(slot): path for path, slot in slots.items()}
        found: set[str] = set()
        for path in (x for x in changed_paths(before, after) if x in slots):
            parent = slots[path].parent
            if path in before:
                found.add(path)
            elif parent is not None and isinstance(parent.value, list | dict | deque | tuple):
                found.add(paths[id(parent)])
        return set(outermost(found))

    def _forget(self, paths: Iterable[str]) -> None:
        slots = self._slots()
        for slot in (slots[path] for path in paths if path in slots):
            if not isinstance(slot.value, torch.Tensor):
                slot.put(Unknown(self._decide))
            elif isinstance(node := self._recording.node_of(slot.value), Node):
                self._numbering.assign(node, _STALE)

    def _decide(self) -> bool:
        self._asked += 1
        if self._asked > len(self._answers):
            self._answers.append(False)
        return self._answers[self._asked - 1]

    def _has_taken_every_branch(self) -> bool:
        """Whether every outcome of the branches on `Unknown`s has been traced.

        If not, the next call gets the next answers, in the order of a depth-first search.
        """
        del self._answers[self._asked :]
        self._asked = 0
        while self._answers and self._answers[-1]:
            self._answers.pop()
        if self._answers:
            self._answers[-1] = True
        return not self._answers
