"""`encode` reads only the sentence's embedding, so its `forward` need not return the tokens'.

Those would make the padded positions visible, and so they would have to be computed.
"""

import inspect
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from sentence_transformers import SentenceTransformer, SparseEncoder

from ...compiler.frontend.state.replacements import Replacement
from ...compiler.frontend.torch_compat import forward_hooks, global_forward_hooks
from .forward import CompiledForward

_POOLED, _BY_TOKEN = "sentence_embedding", ("token_embeddings", "all_layer_embeddings")
_encoding: ContextVar[torch.nn.Module | None] = ContextVar("encoding", default=None)


def adapt(modules: Sequence[Any]) -> dict[Any, type[CompiledForward]]:
    """Prepares the modules of a copy. Returns those that need a `forward` of another kind."""
    # A subclass may read more.
    models = [x for x in modules if type(x) in (SentenceTransformer, SparseEncoder)]
    for model in models:
        model.encode = Encode(model)
    return dict.fromkeys(models, EncoderForward)


class Encode(Replacement):
    NAME = "encode"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(inspect.signature(self).parameters, args, strict=False), **kwargs)
        hooks = forward_hooks(self.module) or global_forward_hooks()
        is_watched = hooks or type(self.module.forward) is not EncoderForward
        reads_more = self.own or is_watched or named.get("output_value", _POOLED) != _POOLED
        token = _encoding.set(None if reads_more else self.module)
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            _encoding.reset(token)


class EncoderForward(CompiledForward):
    def purpose(self) -> Hashable:
        return _encoding.get() is self.module

    def wrapped(self, module: torch.nn.Module) -> torch.nn.Module:
        wrapper = super().wrapped(module)
        if self.purpose():
            wrapper.register_forward_hook(_drop_tokens)
        return wrapper


def _drop_tokens(_: torch.nn.Module, __: Any, features: dict[str, Any]) -> None:
    for name in _BY_TOKEN:
        features.pop(name, None)
