"""A model of sentence-transformers as one function from tokens to embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers.utils.generic import ModelOutput

from ...compiler.frontend.layers import Wrapper
from ...errors import CompileError
from ..huggingface.pretrained import json_of


@dataclass
class Embeddings(ModelOutput):
    last_hidden_state: torch.Tensor | None = None
    pooler_output: torch.Tensor | None = None
    sentence_embedding: torch.Tensor | None = None


class SentenceEmbedder(Wrapper):
    """Returns the outputs of the transformers model, followed by `sentence_embedding`."""

    def __init__(self, model: Any, following: Sequence[torch.nn.Module]) -> None:
        super().__init__()
        self.model, self.following = model, torch.nn.ModuleList(following)
        self.eval()

    @staticmethod
    def encoder_of(whole: Any, name: str) -> tuple[Any, str]:
        """The transformers model in the first module of `whole`, and its subfolder."""
        if (encoder := whole.transformers_model) is None or encoder not in whole[0].children():
            raise CompileError(
                f"{name} begins with a {type(whole[0]).__name__}, and not with a model of "
                "transformers.\nUse stepwell.accelerate, or give a file.py:function that builds it."
            )
        return encoder, json_of(name, "modules.json")[0]["path"]

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        token_type_ids: torch.Tensor | None = None,
    ) -> Embeddings:
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        inputs |= {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        output = self.model(**inputs)
        features = {**inputs, "token_embeddings": output.last_hidden_state}
        if output.get("hidden_states") is not None:
            features["all_layer_embeddings"] = output.hidden_states
        for module in self.following:
            features = module(features)
        return Embeddings(output[0], output.get("pooler_output"), features["sentence_embedding"])
