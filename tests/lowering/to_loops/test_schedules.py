"""The schedules at their edges, on every vector width."""

import ctypes
import mmap
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from attention_cases import attention, attention_inputs
from support import INF, NAN, Model, assert_matches, check, count_kernels, randomised
from torch import nn

import stepwell
from stepwell.dialects.index import Expr, size
from stepwell.lowering.target import cpu as targets
from stepwell.lowering.target.machine import Machine
from stepwell.lowering.to_loops.schedules.products.blocking import Blocking, choose_blocks

r = torch.randn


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


def test_blocks_along_m_n_and_k(target):
    """Several of each, the last one short, on any number of threads."""
    model, x = randomised(nn.Linear(2052, 419)), r(3, 2052)
    one, seven = (
        stepwell.compile(model, x, None, [{0: "rows"}], threads, target=target)
        for threads in (1, 7)
    )
    for rows in (1, 95, 223, 447, 701):
        x = r(rows, 2052)
        assert_matches(seven, model, x)
        assert torch.equal(one(x), seven(x))


def test_a_product_whose_extents_may_be_zero():
    def products(x, y):
        chosen = x[y[:, 0] > 0]
        return chosen.T @ chosen + 1, chosen @ y[:8]

    compiled = check(products, r(9, 8), r(9, 8), threads=2)
    assert_matches(compiled, products, r(9, 8), -torch.rand(9, 8))


@pytest.mark.parametrize("cache_bytes", [256 << 10, 512 << 10, 2 << 20])
@pytest.mark.parametrize("name", targets.NAMED_TARGETS)
def test_a_block_fits_its_stack_and_its_cache(name, cache_bytes):
    target = replace(targets.NAMED_TARGETS[name], machine=Machine(l2_bytes=cache_bytes))

    def blocks(rows):
        steps, tile = (Expr.of(3072),), (6, 16)
        block = choose_blocks(target, target.lanes(), 4, rows, steps, 4, tile)
        return Blocking.of(rows, steps, tile, block)

    dynamic, static, (variable,) = (
        blocks(size("rows")),
        blocks(Expr.of(197)),
        size("rows").variables,
    )
    tallest = dynamic.block_rows.evaluate({variable: np.arange(1, 5000)}).max()
    assert tallest <= dynamic.most_block_rows
    assert (static.most_block_rows + 2 * 16) * static.block_depth * 4 <= cache_bytes


def test_a_tied_embedding_is_stored_once():
    table = r(101, 20)
    tied = Model(lambda m, ids: F.linear(F.embedding(ids, m.table).tanh(), m.table), table=table)
    compiled = check(tied, torch.tensor([[0, 100, 37, 99, 16]]))
    assert set(re.findall(r'graph.weight "(.*?)"', compiled.stages["plan-memory"])) == {
        "table.packed"
    }


def test_a_long_product_keeps_its_precision():
    x, y = torch.rand(3, 2_000_001) + 1, torch.rand(2_000_001, 2) + 1
    exact = (x.double() @ y.double()).float()
    torch.testing.assert_close(stepwell.compile(torch.mm, (x, y))(x, y), exact, rtol=2e-6, atol=0)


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
    room = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    block = np.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), np.uint8)
    assert (
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(block.ctypes.data + room), mmap.PAGESIZE, 0) == 0
    )
    array = block[room - tensor.nbytes : room].view(tensor.numpy().dtype).reshape(tensor.shape)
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


@pytest.mark.parametrize(("depth", "columns"), [(576, 130), (2501, 40)])
def test_one_row_of_a_large_product(depth, columns, target):
    layer = nn.Linear(depth, columns).eval()
    compiled = check(layer, torch.randn(2, depth), dynamic_shapes=[{0: "rows"}], target=target)
    assert_matches(compiled, layer, torch.randn(1, depth))


def test_a_rotary_embedding_needs_no_gather(target):
    def rotate(x, cos, sin):
        return x * cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin

    compiled = check(rotate, torch.randn(3, 5, 64), *torch.randn(2, 5, 64), target=target)
    assert "native.gather" not in compiled.stages["lower-to-loops"]
