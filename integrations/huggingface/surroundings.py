"""The tokenizers, processors and model cards that a module may hold beside its weights."""

from collections.abc import Iterable
from typing import Any

import torch

# They are known by name, so that no library has to be imported for a model that has none.
_BASES = {
    *("PreTrainedTokenizerBase", "ProcessorMixin", "ImageProcessingMixin"),
    *("FeatureExtractionMixin", "CardData", "InputFormatter"),
}


def hide_surroundings(modules: Iterable[torch.nn.Module]) -> None:
    """Hide tokenizers and the like in the modules of a copy from the compiler's search for state.

    The search follows the names in their code through whole libraries, which takes a minute.
    """
    for attributes in map(vars, modules):
        for name, value in list(attributes.items()):
            if any(base.__name__ in _BASES for base in type(value).__mro__):
                attributes[name] = _Hidden(value)


class _Hidden:
    """A proxy that hides a value, since the compiler does not look into its own classes."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __getattr__(self, name: str) -> Any:
        return getattr(self._value, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._value(*args, **kwargs)
