"""Tells the compiler which padded positions of a batch of prompts nobody can see.

transformers keeps the keys and values of padding in the cache, and an encoder's results for it, and
masks them in each later step. If `generate` hands neither out, zeros do as well. skip-padding then
finds that those rows reach no output.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ...compiler.frontend.torch_compat import forward_hooks
from .pretrained import quiet

_private: ContextVar[Any] = ContextVar("private", default=None)


@contextmanager
def generating_privately(model: torch.nn.Module | None) -> Iterator[None]:
    """Inside this context, only `model` itself reads its cache and the results of its encoder."""
    token = _private.set(model)
    try:
        yield
    finally:
        _private.reset(token)


def kept_tokens(model: torch.nn.Module, mask: Tensor) -> Tensor:
    """Which of the new tokens need their keys and values, given their part of the mask.

    A sequence that ends in padding keeps all: a query that sees no key may attend to every one.
    """
    if _private.get() is not model:
        return torch.ones_like(mask, dtype=torch.bool)
    return (mask != 0) | (mask[:, -1:] == 0)


def is_private_encoder(module: torch.nn.Module) -> bool:
    """Whether the results of `module` only go to a decoder that masks their padding."""
    model = _private.get()
    if model is None or not model.config.is_encoder_decoder or model.get_encoder() is not module:
        return False
    return not forward_hooks(module) and model.forward.masks_its_source()


def zero_padding(_: torch.nn.Module, __: Any, kwargs: Mapping[str, Any], output: Any) -> None:
    """An encoder's forward hook. A sequence without a token keeps all, as in `kept_tokens`."""
    if (mask := kwargs.get("attention_mask")) is not None and mask.ndim == 2:
        kept = (mask != 0) | (mask == 0).all(1, keepdim=True)
        output.last_hidden_state = torch.where(kept[..., None], output.last_hidden_state, 0)


def masks_its_source(model: Any) -> bool:
    """A decoder that takes a mask promises not to attend where it is 0. Not all keep that."""
    ids, mask = torch.tensor([[3, 4, 5, 6]]), torch.tensor([[1, 1, 0, 1]])
    given = {"attention_mask": mask, "use_cache": False, "return_dict": True}
    try:
        with quiet():
            encoded = model.get_encoder()(input_ids=ids, attention_mask=mask, return_dict=True)
            kept = model(encoder_outputs=encoded, decoder_input_ids=ids, **given).logits
            zero_padding(model, (), given, encoded)
            dropped = model(encoder_outputs=encoded, decoder_input_ids=ids, **given).logits
    except Exception:  # its source is no text
        return False
    return torch.equal(kept, dropped)
