"""The schedules at their edges, on every vector width."""

import ctypes
import mmap
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import INF, NAN, Model, assert_matches, check, count_kernels, randomised
from torch import nn

import stepwell
from stepwell.lowering import target as targets

r = torch.randn


@pytest.fixture(params=list(targets.NAMED_TARGETS))
def target(request, monkeypatch):
    """A target that this CPU lacks still gets its own tiles and vector width, which LLVM splits."""
    wanted = targets.NAMED_TARGETS[request.param]
    if wanted.missing_on_host():
        stand_in = replace(
            targets.host(),
            vector_bytes=wanted.vector_bytes,
            vector_registers=wanted.vector_registers,
        )
        monkeypatch.setitem(targets.NAMED_TARGETS, request.param, stand_in)
    return request.param


def feed_forward(inner, outer):
    body = lambda m, x: m.down(F.gelu(m.up(x))) + x  # noqa: E731
    return randomised(Model(body, up=nn.Linear(outer, inner), down=nn.Linear(inner, outer)))


@pytest.mark.parametrize("rows", [1, 7, 395])
def test_static_products(target, rows):
    compiled = check(feed_forward(131, 37), r(rows, 37), target=target)
    assert count_kernels(compiled) == 2


def test_dynamic_rows(target):
    model = feed_forward(96, 50)
    compiled = stepwell.compile(
        model, r(2, 3, 50), dynamic_shapes=[({0: "b", 1: "s"},)], target=target
    )
    for shape in [*((1, n) for n in range(1, 19)), (3, 129), (5, 77)]:
        assert_matches(compiled, model, r(*shape, 50))


def test_every_extent_of_a_product_dynamic(target):
    shapes = [{0: "b", 1: "m", 2: "k"}, {0: "b", 1: "k", 2: "n"}]
    compiled = stepwell.compile(
        lambda x, y: x @ y, (r(2, 3, 4), r(2, 4, 5)), None, shapes, target=target
    )
    for b, m, k, n in [(1, 1, 1, 1), (2, 9, 3, 49), (3, 17, 20, 97), (1, 5, 1, 48)]:
        assert_matches(compiled, torch.bmm, r(b, m, k), r(b, k, n))


def test_a_long_product_keeps_its_precision():
    x, y = torch.rand(3, 2_000_001) + 1, torch.rand(2_000_001, 2) + 1
    exact = (x.double() @ y.double()).float()
    torch.testing.assert_close(stepwell.compile(torch.mm, (x, y))(x, y), exact, rtol=2e-6, atol=0)


def attention(q, k, v, keep, bias):
    sdpa = F.scaled_dot_product_attention
    return sdpa(q, k, v, keep), sdpa(q, k, v, bias, scale=0.2), sdpa(q, k, v, is_causal=True)


def attention_inputs(queries, keys, depth=12):
    keep = torch.rand(2, 1, queries, keys) > 0.3
    keep[0, :, 0] = False
    keep[1, :, -1, :-1] = False  # whole blocks of keys are masked before the one that counts
    bias = (r(3, queries, keys) * 3).masked_fill(~keep[0], -INF)
    return r(2, 3, queries, depth), r(2, 3, keys, depth), r(2, 3, keys, depth), keep, bias


def test_attention_with_dynamic_lengths(target):
    shapes = [{2: "q"}, {2: "k"}, {2: "k"}, {2: "q", 3: "k"}, {1: "q", 2: "k"}]
    compiled = stepwell.compile(attention, attention_inputs(5, 7), None, shapes, target=target)
    for queries, keys in [(1, 1), (1, 150), *((n + 14, n) for n in range(2, 10)), (70, 301)]:
        assert_matches(compiled, attention, *attention_inputs(queries, keys))


@pytest.mark.parametrize(("queries", "keys"), [(32, 144), (37, 295)])
def test_attention_with_static_lengths(target, queries, keys):
    compiled = check(attention, *attention_inputs(queries, keys), target=target)
    assert count_kernels(compiled) == 3


def test_attention_with_a_head_too_large_to_fuse():
    compiled = check(attention, *attention_inputs(5, 7, depth=520))
    assert "kernel.attend" not in compiled.stages["plan-memory"]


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


def test_rows_of_any_length(target):
    def rows(x):
        return x.softmax(-1), x.log_softmax(0), x.amax(-1), x.mean(0), x.tanh() * x[0]

    compiled = stepwell.compile(rows, r(3, 4), dynamic_shapes=[{0: "m", 1: "n"}], target=target)
    for shape in [(1, 1), (2, 7), (9, 16), (3, 65), (70, 2049)]:
        assert_matches(compiled, rows, r(shape))


def test_softmax_on_far_apart_logits():
    x = torch.tensor([[410.0, -350.0, 409.0], [-9e3, -9001.0, -INF], [-INF] * 3, [0, NAN, 1]])
    for disable in ([], ["decompose-softmax"]):
        assert count_kernels(check(lambda x: x.softmax(-1), x, disable=disable)) == 1
        assert count_kernels(check(lambda x: x.log_softmax(-1), x, disable=disable)) == 1


def before_a_guard_page(tensor):
    """A copy that ends where readable memory does."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    block = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert (
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(block.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    )
    array = block[size - tensor.nbytes : size].view(tensor.numpy().dtype).reshape(tensor.shape)
    return torch.from_numpy(array).copy_(tensor)


def test_no_kernel_reads_past_an_input(target):
    def mixed(q, k, v, keep, bias):
        return (
            attention(q, k, v, keep, bias),
            q @ k.transpose(2, 3),
            bias.exp().sum(1),
            v.softmax(-1),
        )

    shapes = [{2: "q"}, {2: "k"}, {2: "k"}, {2: "q", 3: "k"}, {1: "q", 2: "k"}]
    compiled = stepwell.compile(mixed, attention_inputs(5, 7), None, shapes, target=target)
    for queries, keys in [(3, 5), (17, 3)]:
        inputs = attention_inputs(queries, keys)
        torch.testing.assert_close(compiled(*map(before_a_guard_page, inputs)), compiled(*inputs))


@pytest.mark.parametrize(
    ("name", "instruction"),
    [
        ("x86-64-v3", r"vfmadd\w+ps\s.*%ymm"),
        ("x86-64-v4", r"vfmadd\w+ps\s.*%zmm"),
        ("aarch64", r"fmla\s+v\d+\.4s"),
    ],
)
def test_each_target_gets_its_own_vectors(name, instruction):
    compiled = stepwell.compile(feed_forward(192, 96), r(64, 96), target=name)
    assert len(re.findall(instruction, compiled.stages["asm"])) >= 24


@pytest.mark.parametrize(
    ("architecture", "features", "lanes"),
    [
        ("x86_64", {"sse4.2"}, 4),
        ("x86_64", {"avx2"}, 8),
        ("x86_64", {"avx2", "avx512f"}, 16),
        ("aarch64", set(), 4),
    ],
)
def test_the_vector_width_follows_the_features(architecture, features, lanes):
    assert targets.Target.describe(architecture, "generic", frozenset(features)).lanes() == lanes
