"""Lends out copies of a model, so that neither a trace nor a run reaches the user's own."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from ..torch_compat import global_forward_hooks
from .borrowing import Borrower
from .carrying import State, TraceAgain
from .copying import Copier
from .holders import OwnCode
from .outside import Outside
from .own_code import CodeCopier
from .registries import registered_classes
from .watching import watching
from .writers import code_that_writes


@dataclass(frozen=True)
class Copy:
    module: torch.nn.Module
    outside: Outside
    reached: list[Any]
    """Callers add the functions that will run for the copy after it has been given back."""


class Original:
    """The user's model. It is only ever read.

    A copy shares what the code that stays as it is, such as a library's, knows of the original. So
    copies are made until no object is both copied and known to such code.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self.module, self.borrower = module, Borrower()
        self._writers: OwnCode | None = None
        self._shared: dict[int, object] = {}
        self._reached = global_forward_hooks()

    @contextmanager
    def copy_to_run(self) -> Iterator[torch.nn.Module]:
        """Yields a copy to run eagerly. It has weights of its own, since it may write them."""
        _copier, copy = self._consistent_copy(shares_weights=False)
        with self.borrower.borrowing():
            yield copy.module

    @contextmanager
    def copy_to_trace(self) -> Iterator[Copy]:
        """Yields a copy to trace, which shares the model's weights.

        It raises `TraceAgain` if the trace has run code that refers to the original of a copied
        object.
        """
        copier, copy = self._consistent_copy(shares_weights=True)
        watched = watching(copier, copy.outside.own_code_borrowed(), copy.reached)
        try:
            with self.borrower.borrowing(), watched if self._writers else nullcontext():
                yield copy
        except (Exception, TraceAgain):
            self._require_consistent(copier, copy)
            raise
        self._require_consistent(copier, copy)

    def _consistent_copy(self, shares_weights: bool) -> tuple[Copier, Copy]:
        while True:
            kind = CodeCopier if self._writers else Copier
            copier = kind(self._shared, shares_weights, self._writers or OwnCode())
            module = copier.whole(self.module)
            outside = self._outside_of(module, copier)
            if not self._writers and (writers := code_that_writes(outside)):
                self._writers = writers
                (probe := CodeCopier(self._shared, True, writers)).whole(self.module)
                self._shared |= {id(x): x for x in registered_classes(probe)}
            elif not self._shares_more(copier, outside):
                return copier, Copy(module, outside, [])

    def _require_consistent(self, copier: Copier, copy: Copy) -> None:
        known = set(map(id, self._reached))
        if new := [x for x in copy.reached if id(x) not in known]:
            self._reached += new
            if self._shares_more(copier, self._outside_of(copy.module, copier)):
                raise TraceAgain(State())

    def _outside_of(self, module: torch.nn.Module, copier: Copier) -> Outside:
        outside = Outside(module, copier, self._reached)
        self.borrower.add(outside.borrowed)
        return outside

    def _shares_more(self, copier: Copier, outside: Outside) -> bool:
        count = len(self._shared)
        self._shared |= {id(x): x for x in outside.known_to_the_original() if copier.has_copied(x)}
        return len(self._shared) > count
