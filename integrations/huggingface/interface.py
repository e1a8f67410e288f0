"""What the arguments of a decoder are called in transformers, and what their axes mean."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...errors import InputError

_FOR_EACH_TOKEN = "input_ids", "inputs_embeds", "token_type_ids", "mm_token_type_ids"
# No argument of the model. It is false for the new tokens whose keys and values nobody will read.
KEPT = "kept_mask"


@dataclass(frozen=True)
class Interface:
    parameters: tuple[str, ...]
    has_encoder: bool

    @staticmethod
    def of(model: Any) -> "Interface":
        parameters = tuple(inspect.signature(model.forward).parameters)
        return Interface(parameters, bool(model.config.is_encoder_decoder))

    @property
    def cache(self) -> str:
        return "cache" if "cache" in self.parameters else "past_key_values"

    @property
    def prefix(self) -> str:
        return "decoder_" * self.has_encoder

    @property
    def ids(self) -> str:
        return f"{self.prefix}input_ids"

    @property
    def mask(self) -> str:
        return f"{self.prefix}attention_mask"

    @property
    def positions(self) -> str:
        return f"{self.prefix}position_ids"

    def counts_positions(self, name: str) -> bool:
        return name in (self.positions, "cache_position")

    def tokens_in(self, arguments: Mapping[str, Any]) -> Any:
        """The new token ids among `arguments`, or their embeddings."""
        names = self.ids, f"{self.prefix}inputs_embeds"
        for name in names:
            if (tokens := arguments.get(name)) is not None and tokens.ndim > 1:
                return tokens
        raise InputError(f"A call with a cache needs {' or '.join(names)}, with a batch axis.")

    def axes_of(self, name: str, rank: int) -> dict[int, str] | None:
        """The dynamic axes of the argument `name`, or None if it is specific to an architecture."""
        if name == self.mask:
            return {0: "batch", 1: "room"}
        if name == self.positions:
            return {rank - 2: "batch", rank - 1: "seq"}
        if name == "cache_position":
            return {0: "seq"}
        if name in ("labels", KEPT) or name in (self.prefix + x for x in _FOR_EACH_TOKEN):
            return {0: "batch", 1: "seq"}
        if name.startswith("encoder_outputs_") and rank == 4:  # its attention weights
            return {0: "batch", 2: "source", 3: "source"}
        if name.startswith("encoder_outputs_"):
            return {0: "batch", 1: "source"}
        if name == "attention_mask":  # for sound it has the length before the encoder's strides
            return {0: "batch", 1: "source_mask"}
        return None

    def first_token(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs, cut down to one position of the decoder."""

        def cut(name: str, tensor: Any) -> Any:
            axes = self.axes_of(name, tensor.ndim) or {}
            ends = (1 if axes.get(n) in ("seq", "room") else None for n in range(tensor.ndim))
            return tensor[tuple(map(slice, ends))]

        return {name: cut(name, tensor) for name, tensor in inputs.items()}
