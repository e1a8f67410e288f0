"""Keeps the tracer's tensors out of `functools.lru_cache`s."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from ..torch_compat import pytree, without_modes
from .slots import PRIMITIVES


def outside_the_trace(cached: Any, body: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    """Stands in for a cached function. `body` gives what to run where the cache cannot be used.

    A call with plain arguments is an ordinary one, and what it returns is a constant of the graph.
    """
    tracer = threading.get_ident()

    @functools.wraps(cached, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # in a branch or a loop
            return cached(*args, **kwargs)
        if threading.get_ident() != tracer:
            return cached(*args, **kwargs)
        if not PRIMITIVES.issuperset(map(type, pytree.tree_leaves((args, kwargs)))):
            return body()(*args, **kwargs)
        with without_modes():
            return cached(*args, **kwargs)

    vars(call).update(cache_info=cached.cache_info, cache_clear=cached.cache_clear)
    call.__wrapped__ = cached.__wrapped__
    return call
