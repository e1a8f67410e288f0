"""Models that PT2E, torchao and torch.ao.quantization have quantised."""

import pytest
import torch
import torch.nn.functional as F
from support import Model, assert_close_overall, in_sweep, randomised, remarks_of
from torch import nn
from torch.ao import quantization as ao
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import stepwell
from stepwell import CompileError
from stepwell.compiler.frontend.torch_compat import define_pt2e_operators

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.usefixtures("without_gradients"),
]
r, i8, u8 = torch.randn, torch.int8, torch.uint8
IDS = torch.tensor([[3, 49, 0], [7, 7, 21]])


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def ops():
    define_pt2e_operators()
    return torch.ops.quantized_decomposed


def linear():
    return randomised(nn.Sequential(nn.Linear(256, 96)))


def dynamic(layer, *args, **options):
    return ao.quantize_dynamic(nn.Sequential(layer).eval(), *args, **options)


def by_torchao(name, model):
    from torchao import quantization as q
    from torchao.prototype.quantization.int4.int4_opaque_tensor import Int4OpaqueTensor

    if name == "packed int4":
        weight = Int4OpaqueTensor.from_hp(model[0].weight.detach(), [1, 32])
        model[0].weight = nn.Parameter(weight, requires_grad=False)
        return model
    asymmetric, groups = q.MappingType.ASYMMETRIC, q.PerGroup(32)
    configs = {
        "int8": q.Int8WeightOnlyConfig(),
        "int8 groups": q.Int8WeightOnlyConfig(granularity=groups),
        "int8 x int8": q.Int8DynamicActivationInt8WeightConfig(),
        "asymmetric x int8": q.Int8DynamicActivationInt8WeightConfig(act_mapping_type=asymmetric),
        "int4": q.IntxWeightOnlyConfig(torch.int4, groups),
        "int3": q.IntxWeightOnlyConfig(torch.int3, groups, mapping_type=asymmetric),
        "int8 x int4": q.Int8DynamicActivationIntxWeightConfig(torch.int4, groups),
    }
    q.quantize_(model, configs[name])
    return model


def check(model, *inputs, dots=1, **options):
    compiled = stepwell.compile(model, inputs, **options)
    assert_close_overall(compiled(*inputs), model(*inputs))
    assert compiled.stages["plan-memory"].count("kernel.dot") == dots
    return compiled


def bytes_per_weight(compiled):
    return len(compiled._program.weights) / (256 * 96)


@pytest.mark.parametrize(
    ("spec", "dtype"),
    [
        (None, torch.qint8),
        in_sweep({nn.Linear: ao.per_channel_dynamic_qconfig}, torch.qint8),
        in_sweep(None, torch.float16),
    ],
)
def test_quantize_dynamic_keeps_its_numbers_and_its_size(spec, dtype):
    model, x = dynamic(linear()[0], spec, dtype), r(5, 256)
    packed = model[0]._packed_params._packed_params
    compiled = check(model, x, dots=dtype is torch.qint8, dynamic_shapes=[{0: "rows"}])
    assert bytes_per_weight(compiled) < 1.1 * dtype.itemsize
    assert model[0]._packed_params._packed_params is packed
    for other in (x[:1], 0 * x, x.abs(), -x.abs(), x * 1e-4, x * 1e-40, x.clamp(-1, 1)):
        assert_close_overall(compiled(other), model(other))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("make", "shape", "dots"),
    [
        (lambda: nn.LSTM(16, 24, 2, bidirectional=True), (4, 3, 16), 8),
        (lambda: nn.GRU(16, 24, batch_first=True), (4, 3, 16), 2),
        (lambda: nn.LSTMCell(16, 24), (3, 16), 2),
        (lambda: nn.GRUCell(16, 24), (3, 16), 2),
        (lambda: nn.RNNCell(16, 24), (3, 16), 2),
    ],
)
def test_recurrent_layers(make, shape, dots):
    assert check(dynamic(make()), x := r(shape), dots=dots).verify(x)


@pytest.mark.sweep
def test_packed_sequences_are_quantised_without_their_padding():
    def body(m, x, lengths):
        return pad_packed_sequence(m.layer(pack_padded_sequence(x, lengths))[0])[0]

    model, x = Model(body, layer=dynamic(nn.GRU(16, 16, bidirectional=True))[0]), r(5, 3, 16)
    x[2:, 2] = 99
    check(model, x, torch.tensor([5, 3, 2]), dots=4)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kind", "config"),
    [
        (nn.Embedding, ao.float_qparams_weight_only_qconfig),
        (nn.EmbeddingBag, ao.float_qparams_weight_only_qconfig),
        (nn.EmbeddingBag, ao.float_qparams_weight_only_qconfig_4bit),
    ],
)
def test_tables(kind, config):
    compiled = check(dynamic(kind(96, 256), {kind: config}), IDS, dots=0)
    assert bytes_per_weight(compiled) < 1.1


@pytest.mark.sweep
def test_a_precision_takes_the_layers_that_are_still_float():
    model, x = nn.Sequential(dynamic(nn.Linear(128, 80)), nn.Linear(80, 64)).eval(), r(21, 128)
    compiled, expected = stepwell.compile(model, x, precision="int8"), model(x)
    assert compiled.stages["plan-memory"].count("kernel.dot") == 2
    assert (compiled(x) - expected).abs().max() < expected.abs().max() / 30


def test_static_quantisation_is_refused_with_the_way_out():
    model = nn.Sequential(torch.ao.nn.quantized.Quantize(0.1, 3, torch.quint8), nn.ReLU())
    with pytest.raises(CompileError, match=r"uses Quantize(.|\n)*convert_pt2e"):
        stepwell.compile(model, r(3))
    with pytest.raises(CompileError, match=r"torch\.quantize_per_tensor(.|\n)*convert_pt2e"):
        stepwell.compile(lambda x: torch.quantize_per_tensor(x, 0.1, 3, torch.quint8), r(3))


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("int4", 0.8),
        *(in_sweep(name, 0.8) for name in ("int3", "int8 x int4", "packed int4")),
        *(in_sweep(name, 1.1) for name in ("int8", "int8 x int8", "asymmetric x int8")),
        in_sweep("int8 groups", 1.3),
    ],
)
def test_torchao_keeps_its_numbers_and_its_size(name, most):
    assert bytes_per_weight(check(by_torchao(name, linear()), r(2, 3, 256))) < most


@pytest.mark.sweep
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_convert_pt2e(is_dynamic, tmp_path):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    layers = nn.Conv2d(16, 20, 3, padding=1), nn.BatchNorm2d(20), nn.ReLU(), nn.Flatten()
    model, x = randomised(nn.Sequential(*layers, nn.Linear(500, 9))), r(2, 16, 5, 5)
    config = x86.get_default_x86_inductor_quantization_config(is_dynamic=is_dynamic)
    quantiser = x86.X86InductorQuantizer().set_global(config)
    (observed := prepare_pt2e(torch.export.export(model, (x,)).module(), quantiser))(x)
    remarks = remarks_of(check(model := convert_pt2e(observed), x, dots=2), "fuse-dequantise", True)
    assert all("multiplied in integers" in remark for remark in remarks)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    for other in (stepwell.accelerate(model), stepwell.compile(tmp_path / "model.pt2")):
        assert_close_overall(other(x), model(x))


@pytest.mark.sweep
def test_the_operators_of_pt2e(ops):
    def body(m, x):
        results, whole = [], (-128, 127, i8)
        for choose in (ops.choose_qparams, ops.choose_qparams_symmetric):
            grid = *choose.tensor(x, 0, 255, 1e-7, u8), 0, 255, u8
            results.append(ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *grid), *grid))
        for choose in (ops.choose_qparams_per_token, ops.choose_qparams_per_token_asymmetric):
            grid = *choose(x, i8), *whole
            results.append(
                ops.dequantize_per_token(ops.quantize_per_token(x, *grid), *grid, x.dtype)
            )
        grid = m.scales, m.zeros, 0, *whole
        results.append(ops.dequantize_per_channel(ops.quantize_per_channel(x, *grid), *grid))
        results.append(ops.fake_quant_per_channel(x, *grid[:-1]))
        grid = m.scales.view(4, 2)[:, :1].expand(4, 4).reshape(8, 2), m.zeros.repeat(2).view(8, 2)
        codes = ops.quantize_per_channel_group(x, *grid, -8, 7, i8, 16)
        return *results, ops.dequantize_per_channel_group(codes, *grid, -8, 7, i8, 16, x.dtype)

    model = Model(body, scales=torch.rand(8).double() / 9, zeros=torch.randint(-3, 3, (8,)))
    check(model, r(8, 32), dots=0)


def test_int_mm_is_exact():
    weight, x = (torch.randint(-128, 128, shape, dtype=i8) for shape in ((2000, 9), (3, 2000)))
    weight[:, 0], x[0, 1:] = -127, -127  # whose sum float32 does not hold
    model = Model(lambda m, x: torch._int_mm(x, m.weight), weight=weight)
    compiled = stepwell.compile(model, x)
    assert torch.equal(compiled(x), model(x)) and "kernel.dot" in compiled.stages["plan-memory"]


@pytest.mark.sweep
def test_int8pack_mm():
    parts = {"weight": torch.randint(-128, 128, (9, 64), dtype=i8), "scales": r(9)}
    check(Model(lambda m, x: torch._weight_int8pack_mm(x, m.weight, m.scales), **parts), r(3, 64))


@pytest.mark.sweep
def test_a_tie_that_falls_the_other_way_is_no_disagreement():
    def body(x):
        return F.relu((x * (1 + 2e-7) if torch.compiler.is_exporting() else x).round())

    x = torch.tensor([2.5, 7.0])
    assert stepwell.compile(body, x)(x).tolist() == [3, 7]


def changed(model):
    if isinstance(model[0], nn.Linear):
        model[0].weight.qdata.numpy()[0] //= 2
    else:
        model[0].set_weight_bias(dynamic(linear()[0])[0].weight(), model[0].bias())
    return model


MODELS = {"torchao": lambda: by_torchao("int8", linear()), "dynamic": lambda: dynamic(linear()[0])}


@pytest.mark.sweep
@pytest.mark.parametrize("name", MODELS)
def test_the_cache_notices_changed_weights(name, tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("STEPWELL_CACHE_SIZE")
    model, x = MODELS[name](), r(3, 256)
    assert [check(model, x)._record.is_reused for _ in range(2)] == [False, True]
    assert not check(changed(model), x)._record.is_reused


@pytest.mark.sweep
@pytest.mark.parametrize("name", MODELS)
def test_an_accelerated_model_notices_changed_weights(name):
    model, x = MODELS[name](), r(3, 256)
    assert_close_overall((fast := stepwell.accelerate(model))(x), model(x))
    assert_close_overall(changed(fast)(x), fast[0].forward(x))
    (fast[0].bias() if name == "dynamic" else fast[0].bias).add_(1)
    assert_close_overall(fast(x), fast[0].forward(x))


@pytest.mark.sweep
@pytest.mark.parametrize("breaks", [False, True])
def test_torch_compile(breaks):
    model, x = by_torchao("int8 x int8", linear()), r(3, 256)

    def broken(x):
        for layer in model:  # Dynamo gives this frame up, and compiles torchao's code in pieces
            x = layer(x)
            torch._dynamo.graph_break()
        return x

    torch.compiler.reset()
    fast = torch.compile(broken if breaks else model, backend="stepwell")
    assert_close_overall(fast(x), model(x))
    expected = changed(model)(x)
    assert_close_overall(fast(x), expected)
