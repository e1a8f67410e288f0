"""Where a model branches on a size, each region of sizes gets a variant."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import (
    Model,
    assert_equal_to_rounding,
    assert_matches,
    assert_stages_parse_back,
    randomised,
    run_command,
    stage_file,
)
from torch import nn
from torch.export import Dim

import stepwell
from stepwell import CompileError, InputError
from stepwell.compiler.cli.main import main
from stepwell.compiler.frontend.shapes import regions

r = torch.randn
BATCH, BOTH = [{0: "batch"}], [{0: "batch", 1: "seq"}]


def padded(x):
    return F.pad(x, (0, 0, 0, 4 - x.shape[0] % 4)) if x.shape[0] % 4 else x * 2


@pytest.mark.parametrize("example", [1, 8, 9, 200])
@pytest.mark.parametrize(
    "function",
    [
        padded,
        lambda x: x.squeeze() * 2,
        lambda x: x[:5].cumsum(0),
        lambda x: x[0] if x.shape[0] == 1 else x * 2,
        lambda x: x[-100:] * 2 if x.shape[0] > 100 else x.t(),
        lambda x: (x.sum(), None) if x.shape[0] < 3 else {"y": x.long()},
        lambda x: x * 2 if x.shape[0] < 5000 else x * 3,
    ],
)
def test_every_size_is_served(function, example):
    compiled = stepwell.compile(function, r(example, 3), None, BATCH)
    for batch in (1, 2, 3, 4, 5, 6, 7, 8, 100, 101, 4999, 5000):
        assert_matches(compiled, function, r(batch, 3))


def attended(query, key):
    is_prompt = query.shape[0] > 1
    return F.scaled_dot_product_attention(query, key, key, is_causal=is_prompt)


@pytest.mark.parametrize("example", [(5, 5), (5, 7), (1, 1)])
@pytest.mark.parametrize(
    "function",
    [
        attended,
        lambda a, b: a.sum(0, keepdim=b.shape[0] >= 5),
        lambda a, b: a + b if a.shape == b.shape else a + b.mean(0),
    ],
)
def test_a_comparison_of_sizes_goes_both_ways(function, example):
    compiled = stepwell.compile(function, [r(n, 4) for n in example], None, [{0: "a"}, {0: "b"}])
    for a, b in ((1, 1), (1, 5), (4, 1), (3, 3), (3, 9), (9, 6)):
        assert_matches(compiled, function, r(a, 4), r(b, 4))


def test_sizes_that_the_model_needs_equal_stay_one():
    def function(a, b):
        assert a.shape == b.shape
        return a + b

    compiled = stepwell.compile(function, (r(5), r(5)), None, [{0: "a"}, {0: "b"}])
    assert_matches(compiled, function, r(3), r(3))
    with pytest.raises(InputError, match="must agree"):
        compiled(r(3), r(1))


@pytest.mark.parametrize("batch", [2, 40])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_pytorchs_choice_of_a_library_makes_no_variant(rank, batch):
    model = randomised(getattr(nn, f"Conv{rank}d")(4, 4, 3, padding=1))
    compiled = stepwell.compile(model, r(batch, 4, *[5] * rank), None, [{0: "batch", 2: "length"}])
    assert not compiled.variants
    assert_matches(compiled, model, r(17, 4, 300, *[5] * (rank - 1)))


def stream():
    def body(m, x):
        window = torch.cat([m.past, x], 2) if x.shape[2] == 1 else F.pad(x, (3, 0))
        m.past.copy_(window[:, :, -3:])
        if x.shape[2] > 1:
            m.prompts.add_(1)
        return m.conv(window).squeeze(2) * m.prompts

    return Model(body, conv=nn.Conv1d(64, 64, 4), past=r(1, 64, 3), prompts=torch.ones(1))


def assert_streams(function, eager):
    for x in (r(1, 64, n) for n in (1, 6, 1, 1, 2, 1)):
        with torch.no_grad():
            assert_equal_to_rounding(function(x), eager(x))


def test_variants_share_their_state_however_the_function_travels(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("STEPWELL_CACHE_SIZE")
    model, options = stream(), {"dynamic_shapes": [({2: "seq"},)]}
    compiled, cached = (stepwell.compile(model, r(1, 64, 6), **options) for _ in range(2))
    assert "taken from the cache" in repr(cached)
    compiled.save(tmp_path / "f.stepwell")
    assert_streams(compiled, eager := copy.deepcopy(model))
    assert_streams(pickle.loads(pickle.dumps(compiled)), copy.deepcopy(eager))
    for function in (cached, compiled.fresh(), stepwell.load(tmp_path / "f.stepwell")):
        assert_streams(function, copy.deepcopy(model))
    assert_streams(compiled, eager)
    compiled.reset()
    assert_streams(compiled, copy.deepcopy(model))


def test_each_variant_can_be_read_verified_profiled_and_resumed(tmp_path):
    model, token = stream(), r(1, 64, 1)
    compiled = stepwell.compile(model, r(1, 64, 6), None, [({2: "seq"},)], dump=tmp_path)
    (decoding,) = compiled.variants
    assert "seq in 1 to 1" in decoding.stages["import"]
    assert_stages_parse_back(decoding)
    assert compiled.verify(token) and compiled.verify(r(1, 64, 3))
    assert len(compiled.profile(token).kernels) == len(decoding._record.kernel_names)
    assert "another path where seq == 1" in "".join(map(str, compiled.remarks))
    resumed = stepwell.compile(stage_file(tmp_path / "variant-1", "import"))
    assert torch.equal(resumed(token), compiled(token))
    stepwell.compile(torch.relu, token, dump=tmp_path)
    assert not (tmp_path / "variant-1").exists()


def test_variants_share_their_weights():
    def body(m, x):
        return m.fc(x).tanh() if x.shape[0] == 1 else m.fc(x) if x.shape[0] % 2 else m.fc(x).relu()

    model = Model(body, fc=nn.Linear(256, 384))
    compiled = stepwell.compile(model, r(4, 256), None, [({0: Dim("batch")},)])
    assert len(compiled.variants) == 3
    assert compiled._program.weights.nbytes < 1.1 * model.fc.weight.nbytes


def test_the_command_runs_each_variant(tmp_path):
    stepwell.compile(lambda x: x.squeeze(), r(4, 3), None, BATCH).save(tmp_path / "f.stepwell")
    assert run_command(main, "bench", tmp_path / "f.stepwell", "--seconds", 0).status == 0


def test_sizes_of_zero_where_the_range_admits_them():
    model = randomised(nn.Sequential(nn.Linear(5, 4), nn.LayerNorm(4)))

    def function(x):
        return model(x), model(x).sum(0), x.mean(1), x.shape[0] + 1

    compiled = stepwell.compile(function, r(3, 6, 5), None, [{0: Dim("batch"), 1: Dim("seq")}])
    for shape in ((0, 6), (0, 1), (3, 0), (1, 0), (0, 0), (1, 1), (2, 7)):
        assert_matches(compiled, function, r(*shape, 5))
    with pytest.raises(InputError, match="compiled for 1 or more"):
        stepwell.compile(function, r(3, 6, 5), None, BATCH)(r(0, 6, 5))


@pytest.mark.parametrize("example", [0, 3])
def test_a_branch_on_emptiness(example):
    def function(x):
        return x.amax(0) if x.numel() else torch.full((2,), -1.0)

    compiled = stepwell.compile(function, r(example, 3), None, [{0: Dim("n", min=0)}])
    for rows in (0, 1, 4):
        assert_matches(compiled, function, r(rows, 3))


def test_a_model_that_fails_on_nothing_refuses_it():
    compiled = stepwell.compile(lambda x: x.amax(0), r(3, 3), None, [{0: Dim("n")}])
    assert '"n" cannot be 0' in str(compiled.remarks[0])
    with pytest.raises(InputError, match="compiled for 1 or more"):
        compiled(r(0, 3))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_bag_of_one_id_or_none(mode):
    bag, shapes = nn.EmbeddingBag(100, 8, mode=mode), [{0: Dim("ids", min=0)}, {0: "batch"}]
    compiled = stepwell.compile(bag, (torch.arange(20), torch.tensor([0, 5, 9])), None, shapes)
    for ids, starts in ((1, [0]), (1, [0, 0, 1]), (0, [0]), (0, [0, 0]), (7, [0, 7])):
        assert_matches(compiled, bag, torch.arange(ids) + 3, torch.tensor(starts))


def test_a_remaining_guard_is_explained_by_its_line():
    def function(x):
        rows = x.view(-1, 12)
        return rows + torch.arange(100.0)[: rows.shape[0], None]

    compiled = stepwell.compile(function, r(8, 3), None, BATCH)
    with pytest.raises(InputError, match=r"test_variants.py:\d+ needs .*`rows = x.view\(-1, 12\)`"):
        compiled(r(9, 3))


def test_a_range_is_explained_by_its_line():
    def function(x):
        return x + torch.arange(50.0)[: x.shape[0]]

    with pytest.raises(InputError, match=r"1 to 50\. The model at test_variants.py:\d+ .*arange"):
        stepwell.compile(function, r(8), None, BATCH)(r(51))
    with pytest.raises(CompileError, match=r'"n" only from 0 to 50\. .*arange'):
        stepwell.compile(function, r(8), None, [{0: Dim("n", max=60)}])


def test_a_path_that_does_not_compile_is_refused_and_the_others_are_served():
    def function(x):
        return torch.special.airy_ai(x) if x.shape[0] % 3 == 0 else x + x.shape[0] % 2

    compiled = stepwell.compile(function, r(4), None, BATCH)
    assert_matches(compiled, function, r(5))
    with pytest.raises(InputError, match=r"test_variants.py:\d+ needs .*airy_ai"):
        compiled(r(6))


def test_the_number_of_variants_has_a_limit(monkeypatch):
    def function(x):
        return x * next(n for n in range(5) if x.shape[0] % 5 == n)

    monkeypatch.setattr(regions, "MOST_VARIANTS", 3)
    compiled, served = stepwell.compile(function, r(10), None, BATCH), 0
    for x in map(r, range(20, 25)):
        try:
            assert_matches(compiled, function, x)
            served += 1
        except InputError as error:
            assert "more than 3 variants" in str(error)
    assert served == 3


def test_a_loop_over_a_size_is_not_compiled_for_each():
    def function(x):
        return sum(x[n] for n in range(x.shape[0])) if x.shape[0] > 30 else x.amax(0)

    compiled = stepwell.compile(function, r(4, 3), None, BATCH)
    assert not compiled.variants
    with pytest.raises(InputError, match="a graph for each size"):
        compiled(r(40, 3))


@pytest.mark.parametrize("axis", [0, 1])
def test_many_ragged_inputs(axis):
    def function(parts):
        return torch.cat(parts, axis).cumsum(axis), parts[7].squeeze()

    def parts(shift):
        return [r(1 + (n + shift) % 5, 3).movedim(0, axis).contiguous() for n in range(20)]

    compiled = stepwell.compile(function, (parts(0),), None, [[{axis: f"n{n}"} for n in range(20)]])
    for shift in range(5):
        assert_matches(compiled, function, parts(shift))
