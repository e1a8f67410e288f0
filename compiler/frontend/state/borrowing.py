"""Puts back what a trace has stored in variables that could not be copied, such as a library's."""

from collections import deque
from collections.abc import Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager

from ..fx.calls import SYMBOLIC
from ..torch_compat import FakeTensor
from .holders import CachedFunction
from .memoised import outside_the_trace
from .outside import Variable, contents_of, unwrapped
from .slots import Slot, slots_from
from .unknown import Unknown

_OF_A_TRACE = FakeTensor | SYMBOLIC | Unknown


class Borrower:
    """Restores the shared variables that a trace or an eager run has changed.

    It remembers where the traces have stored something, since an eager run does the same.
    """

    def __init__(self) -> None:
        self._variables: dict[tuple[int, object], Variable] = {}
        self._soiled: dict[tuple[int, object], Slot] = {}  # the slot keeps the id in use

    def add(self, variables: Iterable[Variable]) -> None:
        self._variables |= {_place_of(x.slot): x for x in variables}

    def note_changed(self, slots: Iterable[Slot]) -> None:
        """Marks for restoring those of the slots, changed by a traced call, that hold numbers."""
        self._soiled |= {_place_of(x): x for x in slots if isinstance(x.value, int | float)}

    @contextmanager
    def borrowing(self) -> Iterator[None]:
        """On exit, restores each place in which a trace has stored something.

        Other threads may change the rest meanwhile, so that is left alone.
        """
        before = contents_of(variables := list(self._variables.values()))
        try:
            with _caches_guarded(x.slot for x in variables):
                yield
        finally:
            after, listed = contents_of(variables), set(before.values())
            # The trace may have filled a list and then replaced it, so the old ones are read too.
            old = slots_from(before.items(), enters_functions=False).values()
            now = [*after.values(), *(x for x in old if x not in listed)]
            held = {id(x.value) for x in listed if not isinstance(x.value, tuple)}
            for slot in (x for x in now if isinstance(x.value, _OF_A_TRACE)):
                while slot.parent is not None and id(slot.parent.value) not in held:
                    slot = slot.parent
                self._soiled[_place_of(slot)] = slot
            _put_back(self._soiled, list(before.values()), now)


@contextmanager
def _caches_guarded(slots: Iterable[Slot]) -> Iterator[None]:
    with ExitStack() as undo:
        for slot in slots:
            if type(cached := unwrapped(slot.value)) is CachedFunction:
                guarded = outside_the_trace(cached, lambda cached=cached: cached.__wrapped__)
                slot.put(guarded if cached is slot.value else type(slot.value)(guarded))
                undo.callback(slot.put, slot.value)
        yield


def _place_of(slot: Slot) -> tuple[int, object]:
    """A key for the slot's location. A list or deque counts as one place, since its items shift."""
    return id(slot.holder), None if isinstance(slot.holder, list | deque) else slot.key


def _put_back(places: Container[tuple[int, object]], before: list[Slot], after: list[Slot]) -> None:
    existed = set(map(_place_of, before))
    for place, slot in {_place_of(x): x for x in after if _place_of(x) in places}.items():
        if isinstance(slot.holder, list | deque):
            slot.holder.clear()
        elif place not in existed and slot.is_item:
            slot.holder.pop(slot.key, None)
        elif place not in existed and isinstance(slot.holder, type):
            delattr(slot.holder, slot.key)
    for slot in (x for x in before if _place_of(x) in places):
        if isinstance(slot.holder, list | deque):
            slot.holder.append(slot.value)
        else:
            slot.put(slot.value)
