import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import (
    HALVES,
    Model,
    assert_matches,
    check,
    check_on_and_off,
    count_kernels,
    in_sweep,
    ops_in,
    randomised,
    remarks_of,
)
from torch import nn
from workloads import FirstOutput

r = torch.randn
PASS = "fuse-gemm-permute"


def assert_stores_straight(compiled):
    assert ops_in(compiled, PASS) == ["gemm_permute"]
    assert count_kernels(compiled) == 1
    assert "arena(0)" in compiled.stages["plan-memory"]


def test_every_permutation_of_odd_sizes():
    orders = list(itertools.permutations(range(4)))[1:]
    model = Model(
        lambda m, *xs: [
            m.fc(x).view(2, 5, 3, 7).permute(o) for x, o in zip(xs, orders, strict=True)
        ],
        fc=nn.Linear(9, 21),
    )
    compiled = check(model, *(r(10, 9) for _ in orders))
    assert ops_in(compiled, PASS) == ["gemm_permute"] * len(orders)
    assert "arena(0)" in compiled.stages["plan-memory"]


@pytest.mark.parametrize(
    "activation",
    [F.relu, F.gelu, nn.GELU("tanh"), F.silu, F.relu6, nn.LeakyReLU(0.2), lambda x: x / 8],
)
def test_a_bias_and_an_activation(activation):
    model = Model(
        lambda m, x: activation(m.fc(x)).view(2, 5, 3, 7).permute(0, 2, 1, 3).contiguous(),
        fc=nn.Linear(9, 21),
    )
    assert_stores_straight(check(model, r(10, 9) * 5))


@pytest.mark.parametrize("dtype", [*HALVES, torch.float64])
def test_other_dtypes(dtype):
    model = Model(lambda m, x: m.fc(x).view(2, 5, 3, 7).tanh().transpose(1, 2), fc=nn.Linear(9, 21))
    assert_stores_straight(check_on_and_off(PASS, model.to(dtype), r(10, 9).to(dtype)))


@pytest.mark.parametrize(
    "layout",
    [
        lambda y: y.unflatten(-1, (6, 7)).transpose(1, 2),
        lambda y: y.unflatten(-1, (6, 7)).transpose(1, 2).transpose(2, 3),
        lambda y: y.unflatten(-1, (3, 2, 7)).permute(2, 0, 3, 1, 4),
    ],
)
def test_dynamic_batch_and_length(layout):
    model = Model(lambda m, x: layout(m.fc(x)), fc=nn.Linear(9, 42))
    compiled = check(model, r(2, 3, 9), dynamic_shapes=[({0: "batch", 1: "seq"},)])
    assert_stores_straight(compiled)
    for batch, seq in ((1, 1), (3, 1), (1, 40), (6, 7)):
        assert_matches(compiled, model, r(batch, seq, 9))


def test_dynamic_rows_that_the_reshape_splits():
    model = Model(lambda m, x: m.fc(x).view(-1, 4, 3, 7).permute(0, 2, 1, 3), fc=nn.Linear(9, 21))
    compiled = check(model, r(8, 9), dynamic_shapes=[({0: 4 * torch.export.Dim("n", max=99)},)])
    assert_stores_straight(compiled)
    assert_matches(compiled, model, r(20, 9))


def test_the_merge_of_heads():
    def merge(weights, values, bias):
        return (weights.softmax(-1) @ values + bias).relu().transpose(1, 2).flatten(2)

    shapes = [{0: "batch", 2: "seq", 3: "seq"}, {0: "batch", 2: "seq"}, None]
    compiled = check_on_and_off(
        PASS, merge, r(2, 3, 5, 5), r(2, 3, 5, 7), r(7), dynamic_shapes=shapes
    )
    assert not {"bmm", "permute", "add", "relu"} & set(ops_in(compiled, PASS))
    assert_matches(compiled, merge, r(3, 3, 11, 11), r(3, 3, 11, 7), r(7))


def test_it_does_not_need_form_linear():
    model = Model(lambda m, x: m.fc(x).view(2, 5, 3, 7).transpose(1, 2), fc=nn.Linear(9, 21))
    assert "gemm_permute" in ops_in(check(model, r(10, 9), disable=["form-linear"]), PASS)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (
            lambda m, x: ((y := m.fc(x)).view(2, 5, 3, 7).transpose(1, 2), y),
            "by graph.return",
        ),
        (
            lambda m, x: ((y := m.fc(x).view(2, 5, 3, 7)).transpose(1, 2), y),
            "by graph.return",
        ),
        (lambda m, x: ((y := m.fc(x)).relu().t(), y), "by graph.return"),
        (lambda m, x: m.fc(x).view(7, 6, 5).transpose(0, 1), "mixes"),
        (lambda m, x: (x.view(2, 5, 9) @ x.view(2, 9, 5).exp()).view(10, 5).t(), "mixes"),
    ],
)
def test_declines(body, reason):
    compiled = check(Model(body, fc=nn.Linear(9, 21)), r(10, 9))
    assert "gemm_permute" not in ops_in(compiled, PASS)
    assert reason in remarks_of(compiled, PASS, False)[0]


def transformer(name, attention):
    settings = {"hidden_size": 30, "num_hidden_layers": 2, "num_attention_heads": 3}
    extra = {
        "Bert": {"intermediate_size": 20, "vocab_size": 50},
        "GPT2": {"vocab_size": 50, "use_cache": False, "bos_token_id": 0, "eos_token_id": 0},
        "ViT": {"intermediate_size": 20, "image_size": 12, "patch_size": 4},
    }
    config = getattr(transformers, f"{name}Config")(
        attn_implementation=attention, initializer_range=0.2, **settings, **extra[name]
    )
    model = getattr(transformers, f"{name}Model")(config)
    return randomised(FirstOutput(model, "pixel_values" if name == "ViT" else "input_ids"))


@pytest.mark.parametrize(
    ("name", "attention"),
    [
        ("Bert", "eager"),
        ("GPT2", "sdpa"),
        ("ViT", "sdpa"),
        in_sweep("Bert", "sdpa"),
        in_sweep("GPT2", "eager"),
        in_sweep("ViT", "eager"),
    ],
)
def test_the_queries_keys_and_values_of_real_models(name, attention):
    def example(batch, seq):
        return r(batch, 3, 12, 12) if name == "ViT" else torch.randint(0, 50, (batch, seq))

    model, axes = transformer(name, attention), {0: "batch"} | ({} if name == "ViT" else {1: "seq"})
    compiled = check(model, example(2, 7), dynamic_shapes=[(axes,)])
    assert_matches(compiled, model, example(3, 19))
    merges_of_heads = 2 * (attention == "eager")
    assert ops_in(compiled, PASS).count("gemm_permute") == 2 * 3 + merges_of_heads
    assert ops_in(compiled, "merge-linears").count("gemm_permute") == 2 + merges_of_heads
