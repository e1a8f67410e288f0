"""The fused kernels of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`.

Those layers avoid them under export, but take them under `torch.compile`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .table import aten, decomposes

_PADDING_MASK = 1


@decomposes(aten._native_multi_head_attention.default)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    q, k, v = (
        functional.linear(*operands).unflatten(-1, (heads, width // heads)).transpose(1, 2)
        for operands in zip(
            (query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True
        )
    )
    scores = q @ k.mT * (width // heads) ** -0.5
    if mask is not None:  # the kernel takes any number but 0 for a place to leave out
        mask = mask[:, None, None] if mask_type == _PADDING_MASK and mask.ndim == 2 else mask
        scores = scores.masked_fill(mask != 0, -torch.inf)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return result, query.new_empty(0)
    return result, weights.mean(1) if average_attn_weights else weights


@decomposes(aten._transformer_encoder_layer_fwd.default)
def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any, **named: Any) -> Tensor:
    projections, (use_gelu, norm_first, eps) = rest[:4], rest[4:7]
    first_norm, second_norm, up, down = (rest[n : n + 2] for n in range(7, 15, 2))
    masking: Any = dict(zip(("mask", "mask_type"), rest[15:], strict=False), **named)

    def attend(x: Tensor) -> Tensor:
        return attention(x, x, x, width, heads, *projections, need_weights=False, **masking)[0]

    def feed_forward(x: Tensor) -> Tensor:
        activation = functional.gelu if use_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *up)), *down)

    for block, (scale, shift) in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], scale, shift, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], scale, shift, eps)
    return x
