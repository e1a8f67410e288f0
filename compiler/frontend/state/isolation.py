"""Lends out copies of a model, so that neither a trace nor a run reaches the user's own."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, wraps
from typing import Any
from unittest.mock import patch

import torch
from torch.fx._symbolic_trace import _Patcher

from .copying import Copier
from .outside import Outside


class Original:
    """The user's model. It is only ever read."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module

    @cached_property
    def outside(self) -> Outside:
        return Outside(self.module)

    @contextmanager
    def copy(self, shares_weights: bool) -> Iterator[torch.nn.Module]:
        """A copy that runs on real tensors needs weights of its own, since it may write them."""
        copier = Copier(self.outside.shared, shares_weights)
        made = copier(self.module)
        with self.outside.borrowed():
            yield made


def other_threads_untraced() -> AbstractContextManager[object]:
    """torch.fx replaces `Module.__call__` and `__getattr__` while it traces, for all threads."""
    patch_method, tracer = _Patcher.patch_method, threading.get_ident()

    def for_this_thread(
        patcher: _Patcher, cls: type, name: str, traced: Callable[..., Any], **options: Any
    ) -> None:
        plain, patching = getattr(cls, name), threading.get_ident()

        @wraps(traced)
        def either(*args: Any, **kwargs: Any) -> Any:
            return (traced if threading.get_ident() == tracer else plain)(*args, **kwargs)

        patch_method(patcher, cls, name, either if patching == tracer else traced, **options)

    return patch.object(_Patcher, "patch_method", for_this_thread)
