"""Equal layers are traced, decomposed and compiled as one, and layers that differ are not."""

from unittest.mock import patch

import pytest
import torch
from architectures import DenseNet
from support import Model, check, check_effects, randomised
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import stepwell
from stepwell.compiler.frontend.capture import equal_calls
from stepwell.compiler.frontend.decompositions import decomposer
from stepwell.lowering.to_llvm import translation as to_llvm

r = torch.randn


def work_for(layers):
    def body(m, x, caches):
        for layer, cache in zip(m.layers, caches, strict=True):
            x = layer(x) + cache.mean(0)
        return x

    blocks = [nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()) for _ in range(layers)]
    model, caches = randomised(Model(body, layers=nn.ModuleList(blocks))), [r(4, 8)] * layers
    with (
        patch.object(equal_calls, "_describe", wraps=equal_calls._describe) as traced,
        patch.object(decomposer, "Recorder", wraps=decomposer.Recorder) as decomposed,
        patch.object(torch.export, "export", wraps=torch.export.export) as exported,
    ):
        shapes = [({0: "batch"}, [{0: "room"}] * layers)]
        compiled = check(model, r(3, 8), caches, dynamic_shapes=shapes)
    calls = (x.call_count for x in (exported, traced, decomposed))
    return *calls, len(set(compiled._record.kernel_names))


def test_more_equal_layers_take_no_more_work():
    assert work_for(3) == work_for(9)
    assert work_for(3)[0] == 1


def test_calls_that_only_look_alike():
    def function(x, whole):
        numbers = [whole * n for n in (1, 1.0, True)] + [1 / (x * n) for n in (0.0, -0.0)]
        with torch.autocast("cpu", torch.bfloat16):
            rounded = x @ x
        return numbers, rounded, x @ x, x.reshape(-1), x.t().reshape(-1), x[1:].as_strided([2], [1])

    check(function, r(3, 3), torch.arange(3))


def test_a_repeated_call_has_memory_of_its_own_and_a_repeated_view_has_not():
    def function(x, y):
        first, second = x.exp(), y.exp()
        first[0].add_(1)
        second[0].mul_(2)
        x.reshape(-1).neg_()
        y.reshape(-1).abs_()
        return first, second, (y > 1).nonzero(), y.view(-1).mul_(3), (y > 1).nonzero()

    check_effects(function, r(3, 4), r(3, 4), dynamic_shapes=[{0: "n"}, {0: "n"}])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (y := x * 2, y.t_().unsqueeze_(0)[0, 1].zero_(), y + 1),
        lambda x: (y := x * 2, z := y[1], y.resize_(2, 2).fill_(7), z * 1),
        lambda x: torch.add(x, 1, out=torch.empty(0)).mul_(2),
        lambda x: torch.sort(x, out=(x.clone(), x.long()))[1] + 1,
        lambda x: (y := x * 1, y.view(torch.int32)[1].bitwise_and_(1 << 30), y)[2],
        lambda x: (y := x * 1, y.t().as_strided([2, 2], [1, 4], 1).neg_(), y)[2],
        lambda x: (y := torch.complex(x, x), y.imag[1].zero_(), y.abs())[2],
        lambda x: torch.vmap(lambda row: (row * 2).add_(row.sum()).outer(row))(x),
    ],
)
def test_writes_of_rarer_kinds(function):
    check_effects(function, r(3, 4))


def test_a_weight_that_wraps_other_tensors():
    def body(m, x):
        both = (x @ m.weight.t()).relu()
        return both.a - both.b

    check(Model(body, weight=TwoTensor(r(5, 4), r(5, 4))), r(3, 4))


def test_each_layer_of_a_densenet_adds_as_many_kernels():
    models = (randomised(DenseNet(layers, growth=2)) for layers in (11, 13, 15))
    few, more, most = (len(check(x, r(1, 2, 4, 4))._record.kernel_names) for x in models)
    assert most - more == more - few


def test_kernels_in_several_object_files(monkeypatch, tmp_path):
    monkeypatch.setattr(to_llvm, "_OPS_PER_MODULE", 1)
    model = nn.Sequential(nn.Linear(8, 9), nn.Tanh(), nn.Linear(9, 7), nn.Softmax(1))
    compiled = check(model, x := r(900, 8), dynamic_shapes=[{0: "batch"}])
    assert len(compiled._program.build.code) > 2
    compiled.save(tmp_path / "f.stepwell")
    assert torch.equal(stepwell.load(tmp_path / "f.stepwell")(x), compiled(x))
    dumped = stepwell.compile(model, x, None, [{0: "batch"}], dump=tmp_path)
    assert dict(dumped.stages) == dict(compiled.stages)
