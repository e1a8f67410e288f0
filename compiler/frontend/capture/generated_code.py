"""torch.fx keeps the source of each graph for good, so memory would grow with each compilation."""

import linecache
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from torch.fx import graph_module


def sources_die_with_their_code() -> AbstractContextManager[object]:
    generate = graph_module._forward_from_src

    def generate_and_watch(*args: Any, **kwargs: Any) -> Callable[..., Any]:
        forward = generate(*args, **kwargs)
        if (name := forward.__code__.co_filename).startswith("<eval_with_key>"):
            weakref.finalize(forward.__code__, _forget, name)
        return forward

    return patch.object(graph_module, "_forward_from_src", generate_and_watch)


def _forget(name: str) -> None:
    graph_module._loader.eval_cache.pop(name, None)
    linecache.cache.pop(name, None)
