"""Wrapper tensor subclasses, such as quantised ones, which run each operator on inner tensors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ..fx.calls import map_values
from ..fx.storage import is_wrapper


@dataclass(frozen=True)
class Wrapper:
    """A wrapper subclass's tensor, with another value in the place of each inner tensor."""

    example: Any
    inner: dict[str, Any]

    @staticmethod
    def of(example: Any, inner: Callable[[str], Any]) -> "Wrapper":
        return Wrapper(example, {name: inner(name) for name in example.__tensor_flatten__()[0]})

    @staticmethod
    def taken_apart(tree: Any, function: Callable[[Any], Any]) -> Any:
        def leaf(x: Any) -> Any:
            if is_wrapper(x):
                return Wrapper.of(x, lambda name: leaf(getattr(x, name)))
            return function(x)

        return map_values(tree, leaf)

    @staticmethod
    def mapped(tree: Any, function: Callable[[Any], Any]) -> Any:
        def leaf(x: Any) -> Any:
            if isinstance(x, Wrapper):
                return replace(x, inner=map_values(x.inner, leaf))
            return function(x)

        return map_values(tree, leaf)

    @staticmethod
    def rebuilt(tree: Any, function: Callable[[Any], Any]) -> Any:
        def leaf(x: Any) -> Any:
            if not isinstance(x, Wrapper):
                return function(x)
            like, inner = x.example, {name: leaf(part) for name, part in x.inner.items()}
            context = like.__tensor_flatten__()[1]
            return type(like).__tensor_unflatten__(inner, context, like.shape, like.stride())

        return map_values(tree, leaf)
