"""Blockwise attention, whether it comes whole or is spelled out."""

import re

import pytest
import torch
import torch.nn.functional as F
from attention_cases import attention, attention_inputs
from support import INF, NAN, Model, assert_matches, check, count_kernels, remarks_of

import stepwell

r = torch.randn


def test_attention_with_dynamic_lengths(target):
    shapes = [{2: "q"}, {2: "k"}, {2: "k"}, {2: "q", 3: "k"}, {1: "q", 2: "k"}]
    compiled = stepwell.compile(attention, attention_inputs(5, 7), None, shapes, target=target)
    for queries, keys in [(1, 1), (1, 150), *((n + 14, n) for n in range(2, 10)), (70, 301)]:
        assert_matches(compiled, attention, *attention_inputs(queries, keys))


@pytest.mark.parametrize(("queries", "keys"), [(32, 144), (37, 295)])
def test_attention_with_static_lengths(target, queries, keys):
    compiled = check(attention, *attention_inputs(queries, keys), target=target)
    assert count_kernels(compiled) == 3


def test_windows_that_share_a_bias_with_its_heads_last():
    def windows(x, bias):
        return F.scaled_dot_product_attention(x, x, x, bias.permute(2, 0, 1))

    compiled = check(windows, r(4, 3, 9, 8), r(9, 9, 3))
    assert "kernel.map (%i0 < 3, %i1 < 9, %i2 < 9)" in compiled.stages["fuse-attention"]


def test_attention_with_a_head_too_large_to_fuse():
    compiled = check(attention, *attention_inputs(5, 7, depth=520))
    assert "kernel.attention" not in compiled.stages["plan-memory"]


def test_grouped_query_attention():
    check(
        lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True),
        r(2, 6, 9, 8),
        r(2, 2, 11, 8),
        r(2, 2, 11, 8),
    )


def test_attention_passes_nan_on():
    q, k, v = r(3, 1, 2, 20, 8)
    q[0, 0, 3, 1] = k[0, 1, 5, 2] = NAN
    assert check(F.scaled_dot_product_attention, q, k, v)(q, k, v)[0, 1].isnan().all()


def test_values_that_share_their_queries_and_keys():
    inputs = r(1, 2, 5, 8), r(1, 2, 7, 8), r(3, 2, 7, 300)
    compiled = check(
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v),
        *inputs,
        dynamic_shapes=[{}, {}, {0: "b"}],
    )
    assert "kernel.attention" in compiled.stages["plan-memory"]


@pytest.mark.parametrize("poison", [NAN, INF, 3e38])
def test_masked_keys_are_only_skipped_if_they_could_not_show(poison):
    def spelled(q, k, v, mask):
        return (q @ k.mT + mask).softmax(-1) @ v

    q, k, v = r(3, 4, 40, 70)
    mask = torch.full((40, 40), -INF).triu(1)
    mask[:34] = mask[:34].masked_fill(torch.arange(34)[:, None] > 15, -INF)  # rows with no key
    k[0, 39, 69] = v[1, 39, 69] = poison
    q[2, 20, 69] = NAN
    compiled = check(spelled, q * 0.3 + 2 * (torch.arange(70) == 69), k * 0.3, v, mask)
    assert "scf.while" in compiled.stages["lower-to-loops"]


@pytest.mark.parametrize("poison", [0, NAN])
def test_the_keys_before_a_window_are_skipped_likewise(poison):
    def local(q, k, v):
        distance = positions(q)[:, None] - positions(k)
        return F.scaled_dot_product_attention(q, k, v, distance.abs() < 21)

    q, k, v = r(3, 2, 205, 8)
    v[1, 3, 7] = poison
    check(local, q, k, v)


def test_a_score_that_turns_back_is_never_skipped():
    def spelled(q, k, v, bias):
        scores = q @ k.mT
        return (bias - scores * scores).softmax(-1) @ v  # -inf at both ends, and not between

    compiled = check(spelled, *r(3, 2, 20, 4), r(20))
    assert "kernel.attention" in compiled.stages["plan-memory"]


def positions(x):
    return torch.arange(x.shape[-2])


SPELLINGS = {
    "plain": lambda q, k, v: (q @ k.transpose(-1, -2) / 8**0.5).softmax(-1) @ v,
    "einsum": lambda q, k, v: torch.einsum(
        "bhij,bhjf->bihf", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v
    ),
    "causal": lambda q, k, v: (
        (q @ k.mT).masked_fill(positions(k) > positions(q)[:, None], -INF).softmax(-1) @ v
    ),
    "capped, with a slope": lambda q, k, v: (
        (5 * (q @ k.mT / 5).tanh() - 0.1 * (positions(k) - positions(q)[:, None]).abs()).softmax(-1)
        @ v
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelled_out_attention_stores_nothing_square(spelling):
    def inputs(queries, keys):
        return r(2, 3, queries, 8), r(2, 3, keys, 8), r(2, 3, keys, 5)

    body = SPELLINGS[spelling]
    compiled = check(body, *inputs(4, 6), dynamic_shapes=[{2: "rows"}, {2: "keys"}, {2: "keys"}])
    assert remarks_of(compiled, "fuse-attention", True)
    assert not re.search(r"kernel.map \(.*rows.*keys", compiled.stages["plan-memory"])
    for sizes in ((1, 1), (37, 150), (301, 3)):
        assert_matches(compiled, body, *inputs(*sizes))


@pytest.mark.parametrize(
    "body",
    [
        lambda m, q, k, v: (q @ k.mT).softmax(-2) @ v,
        lambda m, q, k, v: (q @ k.mT).softmax(-1).mT @ v,
        lambda m, q, k, v: (q @ k.mT).log_softmax(-1) @ v,
        lambda m, q, k, v: (q @ k.mT).softmax(-1)[..., :4] @ v[:, :4],
        lambda m, q, k, v: (q @ k.mT).mT.softmax(-1) @ v,
        lambda m, q, k, v: (weights := (q @ k.mT).softmax(-1), weights @ v),
        lambda m, q, k, v: (q @ m.weight).softmax(-1) @ v,
    ],
)
def test_what_only_resembles_attention_is_left_alone(body):
    compiled = check(Model(body, weight=r(6, 6)), *r(3, 2, 6, 6))
    assert not remarks_of(compiled, "fuse-attention", True)
