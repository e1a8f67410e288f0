"""Each `precision`. tests/end_to_end/test_published_weights.py has real models."""

import random
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checking import compile_and_check
from exact_layers import exact, image, in_four_bits, linear_and_convolution, rows, whole_bytes
from support import (
    INF,
    NAN,
    Model,
    assert_close_overall,
    assert_every_op_has_a_source,
    assert_stages_parse_back,
    count_kernels,
    in_sweep,
    randomised,
    remarks_of,
    stage_file,
)
from torch import nn

import stepwell
from stepwell.compiler.assembly import needs_of
from stepwell.dialects.tensor import DType
from stepwell.lowering.kernel.precision import bf16, integers
from stepwell.lowering.kernel.precision.encodings import to_bytes
from stepwell.lowering.target.cpu import NAMED_TARGETS, host

pytestmark = pytest.mark.usefixtures("without_gradients")
PASSES = {"bf16": "round-to-bf16", "int8": "quantise-to-int8", "int4": "quantise-to-int4"}
both = pytest.mark.parametrize("precision", ["bf16", "int8"])
on_exact_numbers = pytest.mark.usefixtures("exact_numbers")
RUNNABLE = [None, *(name for name, x in NAMED_TARGETS.items() if not needs_of(x).missing())]


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


def narrowed(compiled, precision):
    messages = remarks_of(compiled, PASSES[precision], True)
    return {message.partition(" is stored")[0].split()[-1] for message in messages}


def relative_error(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


def random_layer(draw):
    """It has enough weights, and gives inputs for any batch."""
    if draw.random() < 0.5:
        depth = draw.choice([16, 17, 100, 128, 129, 576, 896, 1100, 4500])
        layer = nn.Linear(depth, draw.choice([130, 192, 333]))
        return exact(layer), lambda batch: rows(batch, depth)
    rank, groups = draw.choice([1, 2]), draw.choice([1, 1, 2])
    channels, window = (
        draw.choice([32, 48, 144] if groups > 1 else [33, 48, 150]),
        draw.randint(1, 3),
    )
    options = {name: draw.randint(1, 2) for name in ("stride", "dilation")}
    kind, sides = (nn.Conv1d, nn.Conv2d)[rank - 1], [draw.randint(5, 9) for _ in range(rank)]
    layer = kind(
        channels * groups, 70, window, padding=draw.randint(0, 2), groups=groups, **options
    )
    return exact(layer), lambda batch: image(batch, channels * groups, *sides)


@pytest.mark.parametrize("seed", [*range(6), *map(in_sweep, range(6, 200))])
@on_exact_numbers
def test_a_random_layer_loses_nothing_on_exact_numbers(seed, monkeypatch):
    draw, precision = random.Random(seed), ("int8", "int8", "bf16")[seed % 3]
    (layer, inputs), target = random_layer(draw), RUNNABLE[seed // 3 % len(RUNNABLE)]
    if seed % 2 and target is None:  # without the instruction, LLVM gets a formula for it
        monkeypatch.setattr(bf16, "has_fast_dot", lambda target: True)
    batches = draw.choice([[1], [13], [3, 1, 17]])
    options = {"dynamic_shapes": [{0: "batch"}] if batches[1:] else None, "target": target}
    functions = compile_and_check(layer, inputs(batches[0]), precision=precision, **options)
    assert narrowed(functions[0], precision) == {"weight"}
    for x in map(inputs, batches):
        for function in functions:
            assert_close_overall(function(x), layer(x))


@pytest.mark.parametrize("name", RUNNABLE)
@on_exact_numbers
def test_the_largest_bytes_do_not_saturate(name):
    layer = nn.Linear(512, 8, bias=False).eval()
    layer.weight.copy_(torch.tensor([127, -127] * 4)[:, None])
    x = torch.tensor([[127.0], [-127.0]]).repeat(1, 512)
    compiled = stepwell.compile(layer, x, precision="int8", target=name)
    torch.testing.assert_close(compiled(x), layer(x), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("base", "feature", "precision", "instruction"),
    [
        ("x86-64-v3", "avx2", "int8", "vpmaddubsw"),
        ("x86-64-v3", "avxvnni", "int8", "vpdpbusd"),
        ("x86-64-v4", "avx512vnni", "int8", "vpdpbusd"),
        ("x86-64-v4", "avx512bf16", "bf16", "vdpbf16ps"),
    ],
)
@on_exact_numbers
def test_a_dot_product_instruction_is_used(base, feature, precision, instruction, monkeypatch):
    plain = NAMED_TARGETS[base]
    monkeypatch.setitem(NAMED_TARGETS, base, replace(plain, features=plain.features | {feature}))
    layer, x = exact(nn.Linear(64, 48)), rows(2, 64)
    compiled = stepwell.compile(layer, x, precision=precision, target=base)
    assert instruction in compiled.stages["asm"]
    if plain.features | {feature} <= host().features:
        assert_close_overall(compiled(x), layer(x))


@both
@on_exact_numbers
def test_other_products_and_tables(precision):
    def body(m, ids, x, columns):
        return m.table(ids), m.head(x), x @ m.stack, m.head.weight @ columns

    table = exact(nn.Embedding(70, 40))
    head = nn.Linear(40, 70, bias=False)
    head.weight = table.weight
    model = Model(body, table=table, head=head, stack=whole_bytes(3, 40, 21, along=1))
    inputs = torch.tensor([[69, 0, 5]]), rows(4, 40), rows(6, 40).T.contiguous()
    compiled = stepwell.compile(model, inputs, precision=precision)
    assert_close_overall(compiled(*inputs), model(*inputs))
    assert len(narrowed(compiled, precision)) == 2
    assert_stages_parse_back(compiled, [PASSES[precision], "plan-memory", "lower-to-loops"])
    assert_every_op_has_a_source(compiled)


@pytest.mark.parametrize(
    ("precision", "share", "error"), [("bf16", 0.52, 5e-3), ("int8", 0.3, 2e-2)]
)
def test_a_tied_model_is_small_and_close(precision, share, error, tmp_path):
    table, hidden, head = nn.Embedding(2880, 192), nn.Linear(192, 192), nn.Linear(192, 2880)
    head.weight = table.weight
    model, ids = (
        randomised(nn.Sequential(table, hidden, nn.GELU(), head)),
        torch.randint(2880, (9,)),
    )
    compiled = stepwell.compile(model, ids, precision=precision, threads=2)
    compiled.save(file := tmp_path / "small.stepwell")
    assert file.stat().st_size < share * sum(x.nbytes for x in model.parameters())
    assert error / 10 < relative_error(compiled(ids), model(ids)) < error
    assert torch.equal(stepwell.load(file, threads=1)(ids), compiled(ids))
    assert compiled.verify(ids)


@on_exact_numbers
def test_one_row_of_one_group_takes_its_offset_once():
    model, x = exact(nn.Linear(64, 8192)), rows(1, 64)
    assert_close_overall(stepwell.compile(model, (x,), precision="int8")(x), model(x))


@pytest.mark.parametrize("seed", [*range(4), *map(in_sweep, range(4, 80))])
@on_exact_numbers
def test_four_bits_lose_nothing_on_exact_numbers(seed):
    draw, target = random.Random(seed), RUNNABLE[seed // 2 % len(RUNNABLE)]
    if seed % 2:
        channels, window = draw.choice([32, 64, 192]), draw.randint(1, 3)
        layer, inputs = nn.Conv2d(channels, 70, window, padding=1), partial(image, 1, channels, 5)
    else:
        depth = draw.choice([32, 576, 1536, 4608])
        layer, inputs = nn.Linear(depth, draw.choice([130, 333])), partial(rows, depth=depth)
    shapes, layer = [{3 if seed % 2 else 0: "n"}], in_four_bits(layer)
    options = {"dynamic_shapes": shapes, "precision": "int4", "target": target}
    functions = compile_and_check(layer, inputs(3), **options)
    assert narrowed(functions[0], "int4") == {"weight"}
    for x, function in product(map(inputs, (1, 3, 17)), functions):
        assert_close_overall(function(x), layer(x))


@pytest.mark.parametrize("is_tied", [False, True])
def test_four_bits_are_stored_two_to_a_byte(is_tied, tmp_path):
    """Only what scores the vocabulary is kept in bytes."""
    table, head = nn.Embedding(1000, 256), nn.Linear(256, 1000)
    body = nn.Linear(256, 2048), nn.GELU(), nn.Linear(2048, 256)
    model, ids = nn.Sequential(table, *body, head).eval(), torch.randint(1000, (9,))
    head.weight = table.weight if is_tied else head.weight
    compiled = stepwell.compile(model, ids, precision="int4", threads=2, dump=tmp_path)
    compiled.save(file := tmp_path / "small.stepwell")
    small = 2 * 256 * 2048 + table.weight.numel() * (not is_tied)
    assert file.stat().st_size < 1.12 * (small * 4.5 / 8 + head.weight.numel())
    assert 0.03 < relative_error(compiled(ids), model(ids)) < 0.16
    assert torch.equal(stepwell.load(file, threads=1)(ids), compiled(ids))
    assert compiled.verify(ids)
    assert_every_op_has_a_source(compiled)
    for stage in ("quantise-to-int8", "plan-memory"):
        again = stepwell.compile(stage_file(tmp_path, stage), precision="int4")
        assert torch.equal(again(ids), compiled(ids))


@pytest.mark.parametrize(
    ("before", "dtype"),
    [
        (torch.relu, "q7"),
        (lambda x: F.max_pool1d(F.relu6(x), 3, 1, 1) * x.abs(), "q7"),
        (lambda x: torch.cat([x[:, :32].relu(), x[:, 32:]], 1), "q8h"),
        (lambda x: x.clamp(min=-1), "q8h"),
        (lambda x: x.relu() - 1, "q8h"),
        (lambda x: torch.where(x.flip(1) < 0, 0, x), "q8h"),
        (lambda x: F.hardtanh(x, 0, 1) * -1, "q8h"),
    ],
)
def test_only_what_is_never_negative_loses_its_sign(before, dtype):
    model, x = Model(lambda m, x: m.fc(before(x)), fc=nn.Linear(96, 48)), torch.randn(5, 96)
    compiled = stepwell.compile(model, x, precision="int8")
    assert f"-> {dtype} " in compiled.stages["quantise-to-int8"]
    assert relative_error(compiled(x), model(x)) < 0.02


@both
def test_images_stay_narrow_between_convolutions(precision):
    layers = nn.Conv2d(256, 64, 1), nn.Conv2d(64, 64, 3, 2, 1), nn.Conv2d(64, 512, 1)
    model = nn.Sequential(*(x for layer in layers for x in (layer, nn.ReLU()))).eval()
    x = torch.randn(1, 256, 41, 43)
    compiled, guarded, _ = compile_and_check(model, x, precision=precision)
    assert relative_error(compiled(x), model(x)) < 0.02
    assert torch.equal(guarded(x), compiled(x))
    assert compiled.verify(x)
    if {"avx512vnni", "avx512bf16"} <= host().features and bf16.has_fast_dot(host()):
        assert compiled.stages[PASSES[precision]].count("-> f32") <= 3


def test_a_norm_quantises_its_own_result():
    model, x = randomised(nn.Sequential(nn.RMSNorm(96), nn.Linear(96, 48))), torch.randn(2, 5, 96)
    compiled = stepwell.compile(model, x, None, [{0: "batch", 1: "seq"}], precision="int8")
    assert count_kernels(compiled) == 2
    x = torch.randn(3, 7, 96)
    assert relative_error(compiled(x), model(x)) < 0.02


def test_the_example_balances_the_channels_but_limits_none():
    layer, sizes = nn.Linear(256, 64).eval(), torch.ones(256)
    sizes[::37] = 40
    x, plain = torch.randn(50, 256) * sizes, torch.randn(50, 256)
    told, untold = (stepwell.compile(layer, example, precision="int4") for example in (x, plain))
    x = torch.randn(50, 256) * sizes * 1000
    assert relative_error(told(x), layer(x)) < 0.5 * relative_error(untold(x), layer(x))
    assert relative_error(told(plain), layer(plain)) < 0.15


def test_channels_that_the_example_leaves_silent_may_be_used():
    layer, example = nn.Linear(256, 64).eval(), torch.randn(50, 256)
    example[:, 40:] = 0
    compiled, x = stepwell.compile(layer, example, precision="int8"), torch.randn(50, 256)
    assert narrowed(compiled, "int8") == {"weight"}
    assert relative_error(compiled(x), layer(x)) < 0.02


def test_variants_share_their_quantised_weights():
    model = Model(lambda m, x: m.fc(x.exp() - 1 if x.shape[0] > 4 else x), fc=nn.Linear(256, 256))
    compiled = stepwell.compile(model, torch.randn(3, 256), None, [({0: "n"},)], precision="int8")
    assert compiled._program.weights.nbytes < 1.3 * 256 * 256
    assert compiled.verify(torch.randn(9, 256))


def test_the_errors_of_a_window_cancel():
    weights = np.random.default_rng(0).uniform(-127, 127, (40, 9, 32)).astype(np.float32)
    errors = to_bytes(weights.reshape(40, -1), 9)["int8"].reshape(40, 9, 32) - weights
    assert np.abs(errors.sum(1)).max() <= 0.501 and np.abs(errors).max() < 1


@both
def test_winograd_stays_where_it_is_faster(precision):
    layer, x = nn.Conv2d(64, 64, 3, padding=1).eval(), torch.randn(1, 64, 56, 56)
    compiled = stepwell.compile(layer, x, precision=precision, target="x86-64-v2")
    assert "Winograd" in remarks_of(compiled, PASSES[precision], False)[0]
    assert remarks_of(compiled, "use-winograd", True)
    small = stepwell.compile(
        layer, x, precision=precision, target="x86-64-v2", disable="use-winograd"
    )
    assert narrowed(small, precision) == {"weight"}


def test_nothing_is_narrowed_unasked():
    stages = stepwell.compile(nn.Linear(64, 64).eval(), torch.randn(1, 64)).stages
    assert not set(PASSES.values()) & set(stages)
    assert "bf16" not in stages["plan-memory"]


@on_exact_numbers
def test_outliers_and_what_is_not_finite_stay_in_their_row_and_group():
    layer, x = exact(nn.Linear(256, 32)), rows(6, 256)
    layer.weight[:, :128] = 0
    x[0, 3], x[1, 200], x[2, 200], x[3], x[4] = 1e9, NAN, INF, 0, x[4] * 1e-42
    y, kept = stepwell.compile(layer, x, precision="int8")(x), [0, 3, 4, 5]
    assert not y[1:3].isfinite().any()
    assert_close_overall(y[kept], layer(x)[kept])


def test_a_rotation_keeps_the_product_and_softens_outliers(monkeypatch):
    layer, x = nn.Linear(200, 40).eval(), torch.randn(30, 200)
    x[range(30), torch.randint(200, (30,))] = 50
    turned = stepwell.compile(layer, x, precision="int8")
    monkeypatch.setattr(integers, "SIGNED", DType.q8)
    straight = stepwell.compile(layer, x, precision="int8")
    errors = [relative_error(f(x), layer(x)) for f in (turned, straight)]
    assert errors[0] < 0.7 * errors[1] < 0.1


def test_an_input_that_all_outputs_weigh_alike_may_be_huge():
    """As before GPT-2's last product, whose softmax cancels that input's large share."""
    layer, x = nn.Linear(64, 300).eval(), torch.randn(5, 64)
    layer.weight[:, 7], x[:, 7] = 0.1 + torch.randn(300) * 1e-4, 500
    ours = stepwell.compile(layer, x, precision="int8")(x)
    assert relative_error(ours - ours.mean(1, True), layer(x) - layer(x).mean(1, True)) < 0.02


def test_what_int8_cannot_hold_is_left_alone():
    def body(m, x, y):
        return m.broken(x), m.small(x), m.wide(x.double()), m.depthwise(y), m.shallow(y[:, :3])

    parts = {
        "broken": nn.Linear(64, 64),
        "small": nn.Linear(64, 8),
        "wide": nn.Linear(64, 64).double(),
        "depthwise": nn.Conv2d(48, 48, 7, groups=48),
        "shallow": nn.Conv2d(3, 16, 7),
    }
    model = Model(body, **parts)
    parts["broken"].weight[3, 4] = INF
    inputs = torch.randn(2, 64), torch.randn(1, 48, 8, 8)
    compiled = stepwell.compile(model, inputs, precision="int8", disable=["merge-linears"])
    torch.testing.assert_close(compiled(*inputs), model(*inputs))
    assert len(remarks_of(compiled, "quantise-to-int8", False)) == 3


@on_exact_numbers
def test_a_stage_is_narrowed_only_before_its_weights_are_packed(tmp_path):
    model, inputs = linear_and_convolution()
    stepwell.compile(model, inputs, dump=tmp_path / "f32")
    early, late = (stage_file(tmp_path / "f32", x) for x in ("fuse-rows", "pack-operands"))
    with pytest.raises(stepwell.CompileError, match=r"needs quantise-to-int8, and .* is past it"):
        stepwell.compile(late, precision="int8")
    first = stepwell.compile(early, precision="int8", dump=tmp_path / "int8")
    assert_close_overall(first(*inputs), model(*inputs))
    for name, precision in [("quantise-to-int8", "f32"), ("pack-operands", "int8")]:
        again = stepwell.compile(stage_file(tmp_path / "int8", name), precision=precision)
        torch.testing.assert_close(again(*inputs), first(*inputs), rtol=0, atol=0)


@both
def test_recurrent_and_half_models(precision):
    model = Model(
        lambda m, x: (m.lstm(x)[0], m.half_layer(x.half()).float()),
        lstm=nn.LSTM(48, 32),
        half_layer=nn.Linear(48, 64).half(),
    )
    compiled = stepwell.compile(model, x := torch.randn(5, 2, 48), precision=precision)
    assert len(narrowed(compiled, precision)) == {"bf16": 2, "int8": 3}[precision]
    assert max(map(relative_error, compiled(x), model(x))) < 0.02
