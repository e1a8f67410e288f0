"""Eager, a rewrite on and that rewrite off all agree, on random graphs around its pattern."""

import copy

import pytest
import torch
from random_patterns import Pattern
from support import assert_stages_parse_back, remarks_of
from torch.export import Dim
from torch.utils import _pytree as pytree

import stepwell

REWRITES = [
    "remove-aliases",
    "form-linear",
    "merge-linears",
    "fold-batch-norm",
    "fuse-gemm-permute",
    "decompose-softmax",
]
# Every third seed has dynamic axes. With many of those, a graph takes up to a minute to trace.
QUICK = 1, 2, 4, 5, 7, 15
LONG = [seed for seed in range(200) if seed not in QUICK]


def compare(rewrite, seed):
    torch.manual_seed(seed)
    pattern = Pattern(rewrite, seed)
    first, *others = pattern.examples
    axes = [Dim.AUTO if extent > 1 else None for extent in first.shape]
    shapes = [[axes, *[None] * len(others)]] if seed % 3 == 0 else None
    off, on = (
        stepwell.compile(pattern, (pattern.examples,), dynamic_shapes=shapes, disable=disable)
        for disable in ([rewrite], [])
    )
    for _ in range(2):
        inputs = [torch.randn_like(x) for x in pattern.examples]
        expected, *actual = (
            pytree.tree_leaves((function(given := copy.deepcopy(inputs)), given))
            for function in (pattern, off, on)
        )
        for leaves in actual:
            for ours, theirs in zip(leaves, expected, strict=True):
                atol = 1e-5 * max(1, float(theirs.nan_to_num(0, 0, 0).abs().max()))
                torch.testing.assert_close(ours, theirs, rtol=0, atol=atol, equal_nan=True)
    return on


@pytest.mark.parametrize("rewrite", REWRITES)
def test_on_and_off_match_eager(rewrite):
    compiled = [compare(rewrite, seed) for seed in QUICK]
    assert (
        sum(bool(remarks_of(function, rewrite, True)) for function in compiled) >= len(QUICK) // 3
    )
    assert_stages_parse_back(compiled[0])


@pytest.mark.sweep
@pytest.mark.parametrize("rewrite", REWRITES)
@pytest.mark.parametrize("seed", LONG)
def test_many_graphs(rewrite, seed):
    compare(rewrite, seed)
