"""Decomposes the fused kernel that `nn.TransformerEncoderLayer` takes under `torch.compile`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .table import decomposes

_PADDING_MASK = 1


def _self_attention(
    x: Tensor,
    heads: int,
    projections: Sequence[Tensor],
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    packed = functional.linear(x, *projections[:2]).unflatten(-1, (3, heads, -1))
    q, k, v = (part.transpose(1, 2) for part in packed.unbind(2))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if mask is not None:  # the kernel takes any number but 0 for a place to leave out
        mask = mask[:, None, None] if mask_type == _PADDING_MASK and mask.ndim == 2 else mask
        scores = scores.masked_fill(mask != 0, -torch.inf)
    mixed = (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)
    return functional.linear(mixed, *projections[2:])


@decomposes("_transformer_encoder_layer_fwd.default")
def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any, **named: Any) -> Tensor:
    projections, (use_gelu, norm_first, eps) = rest[:4], rest[4:7]
    first_norm, second_norm, up, down = (rest[n : n + 2] for n in range(7, 15, 2))

    def attend(x: Tensor) -> Tensor:
        return _self_attention(x, heads, projections, *rest[15:], **named)

    def feed_forward(x: Tensor) -> Tensor:
        activation = functional.gelu if use_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *up)), *down)

    for block, (scale, shift) in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], scale, shift, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], scale, shift, eps)
    return x
