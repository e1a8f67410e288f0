"""`precision="bf16"` and `"int8"`. tests/end_to_end/test_published_weights.py has real models."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from checking import compile_and_check
from exact_layers import exact, image, linear_and_convolution, rows, whole_bytes
from support import (
    INF,
    NAN,
    Model,
    assert_close_overall,
    assert_every_op_has_a_source,
    assert_stages_parse_back,
    in_sweep,
    randomised,
    remarks_of,
    stage_file,
)
from torch import nn

import stepwell
from stepwell.compiler.assembly import needs_of
from stepwell.lowering.kernel.precision import bf16, rotation
from stepwell.lowering.target.cpu import NAMED_TARGETS, host

pytestmark = pytest.mark.usefixtures("without_gradients")
PASSES = {"bf16": "round-to-bf16", "int8": "quantise-to-int8"}
both = pytest.mark.parametrize("precision", PASSES)
on_exact_numbers = pytest.mark.usefixtures("exact_rotation")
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
    table, hidden, head = nn.Embedding(3000, 192), nn.Linear(192, 192), nn.Linear(192, 3000)
    head.weight = table.weight
    model, ids = (
        randomised(nn.Sequential(table, hidden, nn.GELU(), head)),
        torch.randint(3000, (9,)),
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
    x[:, 5::64] = 50
    turned = stepwell.compile(layer, x, precision="int8")
    monkeypatch.setattr(rotation, "MATRIX", np.eye(16, dtype=np.float32))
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
