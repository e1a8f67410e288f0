"""Each kind of model and of example that `compile` takes."""

import copy
from collections import namedtuple

import numpy as np
import pytest
import torch
from support import Model, assert_matches, assert_stages_parse_back, check, randomised
from torch import nn
from torch.export import Dim

import stepwell

r = torch.randn


@pytest.fixture
def mlp():
    return randomised(
        nn.Sequential(nn.Linear(6, 9), nn.BatchNorm1d(9), nn.ReLU(), nn.Dropout(), nn.Softmax(1))
    )


def test_a_function_and_what_it_closes_over(mlp):
    offset = r(9)
    check(lambda x: mlp(x) + offset, r(3, 6))


def test_a_built_in_and_a_bound_method(mlp):
    check(torch.relu, r(5))
    check(mlp.forward, r(3, 6))


def test_a_graph_module(mlp):
    check(torch.fx.symbolic_trace(mlp), r(3, 6))


@pytest.mark.parametrize("form", ["program", "decomposed", "path", "str"])
def test_an_exported_program_brings_its_own_shapes(mlp, form, tmp_path):
    program = torch.export.export(mlp, (r(3, 6),), dynamic_shapes=[{0: Dim("batch", max=20)}])
    torch.export.save(program, path := tmp_path / "mlp.pt2")
    models = {
        "program": program,
        "decomposed": program.run_decompositions(),
        "path": path,
        "str": str(path),
    }
    compiled = stepwell.compile(models[form])
    for batch in (1, 3, 20):
        assert_matches(compiled, mlp, r(batch, 6))
    with pytest.raises(stepwell.InputError, match="compiled for 1 to 20"):
        compiled(r(21, 6))


def test_nested_arguments_and_results():
    Pair = namedtuple("Pair", ["first", "second"])

    def nested(pair, options, scale=1.0):
        return {"sum": Pair(pair[0] + pair[1], None), "rest": [options["x"] * scale, 3]}

    inputs = [r(3), r(3)], {"x": r(2), "flag": True}
    compiled = stepwell.compile(nested, inputs, {"scale": 2.5})
    assert_matches(compiled, nested, (r(3), r(3)), {"flag": True, "x": r(2)}, 2.5)
    assert isinstance(compiled(*inputs, scale=2.5)["sum"], Pair)


def test_arguments_by_name_or_by_position():
    def subtract(x, y, *, z):
        return x - y * z

    compiled = stepwell.compile(subtract, (r(3),), {"z": r(3), "y": r(3)})
    assert_matches(compiled, subtract, r(3), r(3), z=r(3))
    assert_matches(compiled, subtract, z=r(3), y=r(3), x=r(3))


def test_one_tensor_as_two_examples_gives_two_inputs():
    x = r(4)
    assert_matches(stepwell.compile(torch.sub, (x, x)), torch.sub, r(4), r(4))


def test_numpy_in_gives_numpy_out(mlp):
    x = r(3, 6)
    result = stepwell.compile(mlp, x.numpy())(x.numpy())
    assert isinstance(result, np.ndarray)
    np.testing.assert_allclose(result, mlp(x).detach(), atol=1e-6)


def test_compiling_leaves_the_model_alone(mlp):
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x

    model = nn.Sequential(mlp, Counting()).eval()
    before = copy.deepcopy(model.state_dict())
    stepwell.compile(model, r(3, 6), dynamic_shapes=[{0: "batch"}])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model[1].calls == 0
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_later_changes_to_the_model_do_not_reach_the_function():
    model = Model(lambda m, x: (m.fc(x) + m.shift, m.shift), fc=nn.Linear(4, 4), shift=r(4))
    original, x = copy.deepcopy(model), r(2, 4)
    compiled = stepwell.compile(model, x)
    for tensor in model.state_dict().values():
        tensor.zero_()
    assert_matches(compiled, original, x)


def test_a_tied_weight_keeps_its_value_where_it_is_not_folded():
    model = Model(
        lambda m, x: (m.norm(m.a(x)), m.b(x)),
        a=nn.Linear(5, 7),
        b=nn.Linear(5, 7),
        norm=nn.BatchNorm1d(7),
    )
    model.b.weight = model.a.weight
    compiled = check(randomised(model), r(3, 5))
    assert "batch_norm" not in compiled.stages["fold-batch-norm"]
    assert compiled.stages["import"].count(": f32[7, 5]") == 1


@pytest.mark.parametrize("name", ['we"ird\n\\', "größe_1_2", "0", "a b", "%x", "none", "dim", "_1"])
def test_any_name_stays_text(name):
    model = nn.Sequential()
    model.add_module(name.partition("\n")[0].replace('"', "'") + " ", nn.Embedding(5, 4))
    function = Model(lambda m, x: m.inner(x[name]) * x[name].shape[0], inner=model)
    compiled = stepwell.compile(function, ({name: torch.arange(3)},), None, [({name: {0: name}},)])
    assert_matches(compiled, function, {name: torch.arange(5)})
    assert_stages_parse_back(compiled)


def test_a_custom_operator_is_traced_if_it_can_be():
    @torch.library.custom_op("tests::plain", mutates_args=())
    def plain(x: torch.Tensor) -> torch.Tensor:
        return x.sin() * 2

    @torch.library.custom_op("tests::foreign", mutates_args=())
    def foreign(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy() * 2)

    for operator in (plain, foreign):
        operator.register_fake(torch.empty_like)
    check(lambda x: plain(x) + 1, torch.randn(5))
    with pytest.raises(stepwell.CompileError, match=r"tests.foreign, at test_models.py"):
        stepwell.compile(lambda x: foreign(x), torch.randn(5))
