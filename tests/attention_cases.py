"""Attention with each kind of mask, and inputs for it."""

import torch
import torch.nn.functional as F
from support import INF

r = torch.randn


def attention(q, k, v, keep, bias):
    sdpa = F.scaled_dot_product_attention
    return sdpa(q, k, v, keep), sdpa(q, k, v, bias, scale=0.2), sdpa(q, k, v, is_causal=True)


def attention_inputs(queries, keys, depth=12):
    keep = torch.rand(2, 1, queries, keys) > 0.3
    keep[0, :, 0] = False
    keep[1, :, -1, :-1] = False  # whole blocks of keys are masked before the one that counts
    bias = (r(3, queries, keys) * 3).masked_fill(~keep[0], -INF)
    return r(2, 3, queries, depth), r(2, 3, keys, depth), r(2, 3, keys, depth), keep, bias
