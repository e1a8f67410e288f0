"""Attention whose products multiply bfloat16, against PyTorch and the reference evaluator."""

import pytest
import torch
import torch.nn.functional as F
from attention_cases import attention, attention_inputs
from support import INF, NAN, assert_stages_parse_back, in_sweep, parse, remarks_of

import stepwell
from stepwell.compiler.inspect.probes import inputs_of, sizes_of
from stepwell.compiler.inspect.reference.graph import Evaluator
from stepwell.compiler.precision import attention as round_attention
from stepwell.dialects.graph import FuncOp

r = torch.randn
# A weight loses less than this share by its truncation.
TRUNCATION = 2**-7


@pytest.fixture
def on_any_cpu(monkeypatch):
    """A CPU without a dot product of bfloat16 runs the portable microkernel."""
    monkeypatch.setattr(round_attention, "has_fast_dot", lambda _: True)


def rounded(x):
    return x.bfloat16().float()


def assert_near(ours, theirs):
    """Both have the same factors, so only the weights differ, and by less than a truncation."""
    largest = float(theirs.nan_to_num(0, 0, 0).abs().max())
    torch.testing.assert_close(ours, theirs, rtol=0, atol=TRUNCATION * largest, equal_nan=True)


def grouped(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k.float(), v.float(), mask, enable_gqa=True)


def cache_inputs(queries, keys, depth, features):
    k, v = r(2, 2, keys, depth).bfloat16(), r(2, 2, keys, features).bfloat16()
    return rounded(r(2, 6, queries, depth)), k, v, torch.rand(2, 1, 1, keys) > 0.2


@pytest.mark.parametrize(
    ("queries", "depth", "target"),
    [(61, 37, None), in_sweep(5, 64, None), in_sweep(37, 12, "x86-64-v2")],
)
def test_masks_biases_and_odd_sizes(queries, depth, target, on_any_cpu):
    def inputs(keys):
        q, k, v, *masks = attention_inputs(queries, keys, depth)
        return *map(rounded, (q, k, v)), *masks

    shapes = [{}, {2: "k"}, {2: "k"}, {3: "k"}, {2: "k"}]
    f = stepwell.compile(attention, inputs(7), None, shapes, precision="bf16", target=target)
    assert remarks_of(f, "round-attention", True) == ["attention multiplies bfloat16"] * 3
    for given in map(inputs, (1, 2, 7, 128, 301)):
        for ours, theirs in zip(f(*given), attention(*given), strict=True):
            assert_near(ours, theirs)


@pytest.mark.parametrize(
    ("depth", "features", "target"),
    [(37, 50, None), in_sweep(64, 64, None), in_sweep(8, 200, "x86-64-v2")],
)
def test_a_cache_of_bfloat16(depth, features, target, on_any_cpu):
    shapes = [{2: "seq"}, {2: "keys"}, {2: "keys"}, {3: "keys"}]
    example = cache_inputs(3, 9, depth, features)
    f = stepwell.compile(grouped, example, None, shapes, precision="int8", target=target)
    assert "kernel.attention safe bf16" in f.stages["round-attention"]
    assert "schedule decode_attention" in f.stages["select-schedules"]
    for queries, keys in [(1, 1), (1, 18), (1, 257), (1, 2203), (2, 3), (35, 150)]:
        _, k, v, mask = given = cache_inputs(queries, keys, depth, features)
        assert_near(f(*given), grouped(*given))
        mask[..., -1] = True
        k[0, 0, 0, -1], v[0, 1, -1, 0], v[1, 0, -1, -1] = NAN, INF, NAN
        mask[0, ..., 0] = True
        assert_near(f(*given), grouped(*given))


def test_the_evaluator_rounds_as_the_code_does(on_any_cpu):
    inputs = tuple(r(3, 2, 20, 16))
    f = stepwell.compile(F.scaled_dot_product_attention, inputs, precision="bf16")
    assert_stages_parse_back(f, ["round-attention", "lower-to-loops"])
    arrays = inputs_of(f._signature, inputs, {})
    evaluator = Evaluator({}, sizes_of(f._signature, arrays))
    (reference,) = evaluator.run(FuncOp.of(parse(f.stages["round-attention"])), arrays)
    ours, exact = f(*inputs), F.scaled_dot_product_attention(*inputs)
    assert (ours - torch.from_numpy(reference)).norm() < (ours - exact).norm() / 5


def test_what_keeps_its_dtype(on_any_cpu):
    def three(q, k, v, offset):
        sdpa = F.scaled_dot_product_attention
        return sdpa(q, k + offset, v), sdpa(q[:, :1], k, v), sdpa(*(x.double() for x in (q, k, v)))

    inputs = *r(3, 2, 9, 8), r(8) * 300  # it cancels in the softmax, but not once it is rounded
    f = stepwell.compile(three, inputs, precision="bf16")
    reasons = remarks_of(f, "round-attention", False)
    for reason, words in zip(reasons, ["is off by", "single query", "float64"], strict=True):
        assert words in reason
    torch.testing.assert_close(f(*inputs), three(*inputs), rtol=0, atol=1e-3)
