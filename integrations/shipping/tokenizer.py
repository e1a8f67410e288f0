"""A tokenizer with the truncation and the padding that its model is used with."""

from collections.abc import Sequence
from dataclasses import dataclass
from inspect import signature
from typing import Any

import torch

from ..huggingface.pretrained import context_length, file_of, loading

TEXTS = ["A stepwell keeps its water cool through the dry season.", "Is it Deep?"]
# The first is longer than most models take.
LONG_TEXTS = [" ".join([TEXTS[0]] * 60), *TEXTS]
_FILES = "tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json", "spiece.model"
# transformers says "no limit" with a huge number.
_NO_LIMIT = 1 << 40


@dataclass(frozen=True)
class Tokenization:
    tokenizer: Any
    most_tokens: int | None

    @staticmethod
    def of(name: str, model: Any) -> "Tokenization | None":
        """The tokenization for a model, or None if it has no tokenizer or reads no text."""
        reads_text = any(x.endswith("input_ids") for x in signature(model.forward).parameters)
        if not reads_text or not any(file_of(name, x) for x in _FILES):
            return None
        with loading(name, "a tokenizer") as transformers:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        own = tokenizer.model_max_length
        return Tokenization(tokenizer, own if own < _NO_LIMIT else context_length(model.config))

    def batch(self, texts: Sequence[str]) -> dict[str, torch.Tensor]:
        """Tokenize `texts` with transformers. Without a pad token, only the first text is used."""
        pads = self.tokenizer.pad_token_id is not None
        limit = {"truncation": self.most_tokens is not None, "max_length": self.most_tokens}
        chosen = list(texts if pads else texts[:1])
        return dict(self.tokenizer(chosen, padding=pads, return_tensors="pt", **limit))

    def standalone(self) -> Any:
        """The tokenizer as a `tokenizers.Tokenizer`, or None if it is written in Python."""
        own = self.tokenizer
        if (backend := getattr(own, "backend_tokenizer", None)) is None:
            return None
        alone = type(backend).from_str(backend.to_str())
        alone.no_truncation()
        alone.no_padding()
        if self.most_tokens is not None:
            alone.enable_truncation(self.most_tokens, direction=own.truncation_side)
        if own.pad_token_id is not None:
            pad = {"pad_id": own.pad_token_id, "pad_type_id": own.pad_token_type_id}
            alone.enable_padding(direction=own.padding_side, pad_token=own.pad_token, **pad)
        return alone

    def as_served(self, texts: Sequence[str]) -> dict[str, torch.Tensor]:
        """Tokenize `texts` as a server would: with the standalone tokenizer, if there is one."""
        usual = self.batch(texts)
        if (alone := self.standalone()) is None:
            return usual
        rows = alone.encode_batch(list(texts[: len(usual["input_ids"])]))
        fields = {"input_ids": "ids", "token_type_ids": "type_ids"}
        return {
            name: torch.tensor([getattr(row, fields.get(name, name)) for row in rows])
            for name in usual
        }
