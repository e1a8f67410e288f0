"""The model behind a compiled function, which `verify` compiles and runs again."""

import inspect
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ...lowering.layers import Layers
from ..pipeline import Step

# A larger model is held weakly, so that whoever drops it gets its memory back.
LARGEST_MODEL_KEPT = 4 << 20


class Origin:
    def __init__(
        self,
        model: Any,
        arguments: tuple[tuple[Any, ...], dict[str, Any]] | None,
        dynamic_shapes: Any,
        steps: Sequence[Step],
        layers: Layers,
        weights: Iterable[np.ndarray],
    ) -> None:
        self.arguments, self.dynamic_shapes, self.steps = arguments, dynamic_shapes, steps
        self.layers = layers
        held: Any = Path(model).absolute() if isinstance(model, str | os.PathLike) else model
        self.model: Callable[[], Any] = lambda: held
        """Returns the model, or None once it has been freed."""
        if sum(weight.nbytes for weight in weights) > LARGEST_MODEL_KEPT:
            with suppress(TypeError):  # such as a path, which holds no weights
                self.model = (weakref.WeakMethod if inspect.ismethod(held) else weakref.ref)(held)


def name_of(model: Any) -> str:
    if isinstance(model, str | os.PathLike):
        return Path(model).name
    return model.__name__ if inspect.isroutine(model) else type(model).__name__
