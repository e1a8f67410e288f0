"""`keep_float`, and `f.sensitivity`, which finds the names for it."""

import re

import pytest
import torch
import torch.nn.functional as F
from causal_models import saved
from support import Model, assert_close_overall, randomised, remarks_of, run_command, stage_file
from torch import nn

import stepwell
from stepwell import CompileError
from stepwell.compiler.cli.main import main

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


def linear():
    return nn.Linear(48, 48)


def chain():
    return nn.Sequential(linear(), nn.Tanh(), nn.Sequential(linear())).eval(), torch.randn(4, 48)


def kept(function):
    """Each weight that `keep_float` has kept, with the pattern."""
    return dict(re.findall(r"(\S+) stays in float: keep_float has '(.*?)'", text_of(function)))


def narrowed(function):
    return set(re.findall(r"(\S+) is stored as", text_of(function)))


def text_of(function):
    return "\n".join(remark.message for remark in function.remarks)


def error_of(function, model, x):
    return float((function(x) - model(x)).norm() / model(x).norm())


def tangled():
    """Its weights are tied, merged, folded, and read from outside their modules."""

    def body(m, ids):
        x = m.norm(m.fc(m.table(ids))).tanh()
        return m.head(m.q(x) * F.linear(x, m.k.weight) + m.v(x) + x @ m.plain)

    parts = {name: linear() for name in ("fc", "q", "k", "v", "head")}
    parts |= {"table": nn.Embedding(48, 48), "norm": nn.BatchNorm1d(48)}
    model = randomised(Model(body, **parts))
    model.head.weight, model.plain = model.table.weight, torch.randn(48, 48).exp_() / 48
    return model, torch.arange(9)


def test_only_the_named_layers_stay():
    model, ids = tangled()
    patterns = ["head", "norm", "k*"]
    function = stepwell.compile(model, ids, precision="int8", keep_float=patterns)
    assert sorted(kept(function).values()) == sorted(patterns)
    assert narrowed(function) == {"q.merged_weight"}
    assert [set(x.names) for x in function.sensitivity(ids).layers] == [{"q", "v"}]


def test_each_name_in_the_table_keeps_its_weight():
    model, ids = tangled()
    function = stepwell.compile(model, ids, precision="bf16", disable="merge-linears")
    table = function.sensitivity(ids)
    assert set(table.worst(9)) == {"table", "head", "fc", "norm", "q", "k", "v", "plain"}
    assert table.error == pytest.approx(error_of(function, model, ids), 0.05)
    names = [layer.names[-1] for layer in table.layers]
    function = stepwell.compile(model, ids, precision="bf16", keep_float=names)
    assert_close_overall(function(ids), model(ids))
    with pytest.raises(stepwell.Error, match="no narrowed weight"):
        function.sensitivity(ids)


def test_the_table_ranks_by_the_cost_on_the_given_inputs():
    model = Model(lambda m, x, y: m.a(x) + m.b(y), a=linear(), b=linear())
    loud, quiet = 30 * torch.randn(4, 48), torch.randn(4, 48)
    function = stepwell.compile(model, (quiet, quiet + 1), precision="int8")
    assert function.sensitivity(quiet, loud).worst(2) == ["b", "a"]
    _, first, _, last = repr(function.sensitivity(loud, quiet)).splitlines()
    assert re.fullmatch(r"\d\.\d\de-0\d +99\.\d% +int8 +0\.01 +a", first)
    assert last.endswith("with all 2 weight(s) narrowed")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("2.O", r"'2.O', which matches no submodule.*\n.* such as '2.0'"),
        (["0", "weight"], r"'weight', which matches no .*\n.* such as '0.weight', '2.0.weight'"),
        (nn.Sequential(), "takes names, but has a Sequential"),
    ],
)
def test_a_wrong_name_is_an_error(given, message):
    with pytest.raises(CompileError, match=message):
        stepwell.compile(*chain(), precision="int8", keep_float=given)
    with pytest.raises(CompileError, match=message):
        stepwell.accelerate(chain()[0], precision="int8", keep_float=given)


def test_accelerate_names_from_the_whole_model_and_the_cache_knows(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("STEPWELL_CACHE_SIZE", "1G")
    model, x = chain()
    for name, expected in [("2.0", {"model.0.weight": "2.0"}), ("0", {})]:
        inner = stepwell.accelerate(model, precision="bf16", keep_float=name)[2]
        inner(x)
        assert kept(*inner.forward.functions) == expected


def test_the_backend_names_from_the_whole_model_across_a_graph_break():
    def broken(m, x):
        torch._dynamo.graph_break()
        return m.fc(x)

    model, x = nn.Sequential(linear(), Model(broken, fc=linear())).eval(), torch.randn(4, 48)

    def run(*names):
        torch.compiler.reset()
        options = {"freezing": True, "precision": "int8", "keep_float": names}
        return torch.compile(model, backend="stepwell", options=options)(x)

    assert_close_overall(run("0", "1.fc"), model(x))
    assert (run("0") - model(x)).abs().max() > 1e-3
    with pytest.raises(CompileError, match=r"'fc', which matches no.*\n.* such as '1.fc'"):
        run("fc")


def test_a_dump_keeps_the_users_names(tmp_path):
    model, x = chain()
    stepwell.compile(model.forward, x, precision="int8", keep_float="0", dump=tmp_path)
    early, late = (stage_file(tmp_path, x) for x in ("fold-padding", "quantise-to-int8"))
    options = "--precision", "int8", "--keep-float", "0,2.*", "-o", tmp_path / "m.stepwell"
    assert run_command(main, "compile", early, *options).status == 0
    assert_close_overall(stepwell.load(tmp_path / "m.stepwell")(x), model(x))
    assert kept(stepwell.compile(late, precision="int8")) == {"model.0.weight": "0"}
    assert "obeyed by round-attention" in run_command(main, "compile", late, *options).errors


@pytest.mark.sweep
def test_a_language_model_is_named_as_transformers_names_it(tmp_path):
    folder = saved(tmp_path, "llama", hidden_size=64, tie_word_embeddings=True)
    with pytest.raises(CompileError, match=r"such as 'model.layers.0'"):
        stepwell.LanguageModel(folder, precision="int8", keep_float="layers.0.*")
    names = ["lm_head", "model.layers.0.*"]
    step = stepwell.LanguageModel(folder, precision="int8", keep_float=names).function
    assert set(kept(step).values()) == set(names)
    assert narrowed(step) and all(".layers.1." in weight for weight in narrowed(step))


def test_a_precision_with_two_passes():
    parts = {name: nn.Linear(128, 128) for name in ("a", "b", "head")}
    model = Model(lambda m, x: m.head(m.b(m.a(m.table(x)))), table=nn.Embedding(128, 128), **parts)
    model.head.weight, ids = model.table.weight, torch.arange(9)
    function = stepwell.compile(model, ids, precision="int4", keep_float="b")
    table = function.sensitivity(ids)
    assert kept(function) == {"b.weight": "b"}
    assert {min(x.names): x.precision for x in table.layers} == {"a": "int4", "head": "int8"}
    assert table.error == pytest.approx(error_of(function, model, ids), 0.05)


def test_attention_stays_in_float_with_its_module():
    layer = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True).eval()
    options = {"precision": "int8", "target": "x86-64-v4-bf16"}
    for kept in ([], ["self_attn"]):
        compiled = stepwell.compile(layer, torch.randn(1, 9, 64), keep_float=kept, **options)
        assert len(remarks_of(compiled, "round-attention", not kept)) == 1
