import pytest
import torch
import torch.nn.functional as F
from support import assert_matches, assert_stages_parse_back, check, in_sweep
from torch import nn
from torch.export import Dim

import stepwell
from stepwell import CompileError, InputError

r = torch.randn


def scale(x, y):
    return (x * y[:, None]).sum(1) / x.shape[1]


@pytest.mark.parametrize(
    "shapes",
    [
        {"x": {0: "batch", 1: "seq"}, "y": {0: "batch"}},
        (["batch", "seq"], ("batch",)),
        [{0: Dim("batch"), -1: Dim("seq", max=99)}, {0: "batch"}],
        [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, {0: Dim.DYNAMIC}],
    ],
)
@pytest.mark.parametrize("example_batch", [1, 3])
def test_ways_to_declare_sizes(shapes, example_batch):
    compiled = stepwell.compile(scale, (r(example_batch, 4), r(example_batch)), None, shapes)
    for batch, seq in [(1, 1), (1, 9), (7, 1), (5, 33)]:
        assert_matches(compiled, scale, r(batch, seq), r(batch))


def test_names_reach_the_types():
    compiled = stepwell.compile(
        lambda x: x.flatten().exp(), r(3, 4), None, [{0: "batch", 1: Dim("seq", min=3, max=9)}]
    )
    assert (
        "(%x: f32[batch, seq]) sizes(batch in 1 to inf, seq in 3 to 9)" in compiled.stages["import"]
    )
    assert "f32[batch * seq]" in compiled.stages["import"].replace("seq * batch", "batch * seq")


def test_a_derived_size():
    def shifted(x, y):
        return x + y[1::2]

    n = Dim("n", max=50)
    compiled = stepwell.compile(shifted, (r(4), r(9)), None, [{0: n}, {0: 2 * n + 1}])
    assert_matches(compiled, shifted, r(11), r(23))
    with pytest.raises(InputError, match=r'y has 22 at axis 0 \("2 \* n \+ 1"\)'):
        compiled(r(11), r(22))


@pytest.mark.parametrize("function", [lambda x: x.squeeze().sum(0), lambda x: x[:2] * 2])
def test_size_one_gets_a_variant_where_the_graph_does_not_hold(function):
    compiled = stepwell.compile(function, torch.zeros(5, 3), None, [{0: "batch"}])
    for batch in (1, 2, 4):
        assert_matches(compiled, function, r(batch, 3))


def test_size_one_is_refused_where_the_model_fails_and_a_remark_says_why():
    compiled = stepwell.compile(lambda x: x[1].exp(), r(5, 3), None, [{0: "batch"}])
    with pytest.raises(InputError, match=r"x has 1 at axis 0.*compiled for 2 or more"):
        compiled(r(1, 3))
    (remark,) = (remark for remark in compiled.remarks if remark.stage == "import")
    assert not remark.applied
    assert '"batch" cannot be 1' in remark.message


@pytest.mark.parametrize("saved", [False, True])
def test_a_condition_that_export_assumed_is_checked(saved, tmp_path):
    class Branching(torch.nn.Module):
        def forward(self, *inputs):
            return inputs[0] * 2 if inputs[0].shape[0] % 3 == 0 else inputs[0] + 1

    model, shapes = Branching(), [({0: Dim.DYNAMIC},)]
    if saved:
        torch.export.save(
            torch.export.export(model, (r(6),), dynamic_shapes=shapes), tmp_path / "m.pt2"
        )
        compiled = stepwell.compile(tmp_path / "m.pt2")
    else:
        compiled = stepwell.compile(torch.export.export(model, (r(6),), dynamic_shapes=shapes))
    assert_stages_parse_back(compiled)
    with pytest.raises(InputError, match=r"needs .*% 3.* but got \w+ = 7"):
        compiled(r(7))
    assert_matches(compiled, model, r(9))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([{0: "n", 1: "n"}, {0: "n"}], 'give "n" two sizes'),
        ([{2: "n"}, None], "has no axis 2"),
        ([["n"], None], "has 2 axes, not 1"),
        ({"z": {0: "n"}}, "does not fit the example inputs"),
        ([{0: "n"}, None], "torch.export could not capture"),
    ],
)
def test_bad_declarations(shapes, message):
    with pytest.raises(CompileError, match=message):
        stepwell.compile(scale, (r(3, 4), r(3)), None, shapes)


def convolutions():
    layers = nn.Conv2d(3, 4, 3, 2, 1), nn.MaxPool2d(3, 2, 1), nn.Conv2d(4, 5, 3, 2, 1)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d((2, 3)), nn.Flatten()).eval()


@pytest.mark.parametrize("example", [(1, 3, 8, 8), (2, 3, 30, 41)])
@pytest.mark.parametrize(
    "axes",
    [{0: "n", 2: "h", 3: "w"}, {0: Dim("n"), 2: Dim("h", min=1, max=99), 3: Dim("w", max=99)}],
)
def test_every_image_size_in_the_range(example, axes):
    model = convolutions()
    compiled = stepwell.compile(model, r(example), None, [axes])
    for n, h, w in ((1, 1, 1), (2, 1, 50), (1, 8, 9), (3, 99, 2), (1, 17, 64)):
        assert_matches(compiled, model, r(n, 3, h, w))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (
            x[..., 1:] - x[..., :-1],
            torch.cat([x[..., 1:], x], -1),
            F.pad(x[..., 1:], (1, 0)),
        ),
        lambda x: (x / x.shape[-1] ** 0.5, torch.full((2,), x.shape[-1] / 3), x.shape[-1] + 1),
        lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear"),
        lambda x: F.interpolate(x, scale_factor=(2, 1.5)),
        lambda x: F.interpolate(x, (5, 4), mode="bicubic", antialias=True),
        lambda x: F.interpolate(F.avg_pool2d(x, 2, ceil_mode=True), x.shape[2:]) + x,
        lambda x: (x.flip(-1).roll(1, -2), x.sort(), x.argmax(-2), x.cummax(-1), x.triu()),
        lambda x: F.group_norm(F.pad(x, (1, 1, 1, 1), "replicate"), 1),
        in_sweep(lambda x: torch.fft.rfft(x).real),  # test_fourier.py has a dynamic length
    ],
)
def test_operators_on_dynamic_sizes(function):
    compiled = stepwell.compile(function, r(1, 2, 9, 12), None, [{2: "h", 3: "w"}])
    assert_stages_parse_back(compiled)
    for h, w in ((1, 1), (2, 2), (10, 3), (1, 20), (30, 7)):
        assert_matches(compiled, function, r(1, 2, h, w))


@pytest.mark.parametrize("label", ["batch * seq", "tokens"])
def test_an_input_whose_size_is_a_product(label):
    def function(x, y):
        return x.flatten() + y

    compiled = stepwell.compile(function, (r(3, 4), r(12)), None, [["batch", "seq"], [label]])
    for batch, seq in ((1, 1), (5, 1), (2, 7)):
        assert_matches(compiled, function, r(batch, seq), r(batch * seq))
    with pytest.raises(InputError, match=r"Axis 0 of y .* but got batch = 2, seq = 3, y_axis0 = 7"):
        compiled(r(2, 3), r(7))


def test_a_relation_that_only_the_declaration_states():
    compiled = stepwell.compile(lambda x, y: x.sum() + y, (r(7), r(3)), None, [["h"], ["h // 2"]])
    assert compiled(torch.ones(9), torch.ones(4)).tolist() == [10] * 4
    with pytest.raises(InputError, match=r'Axis 0 of y \("h // 2"\)'):
        compiled(r(9), r(5))


@pytest.mark.parametrize("axes", [("past", "total"), ("past", "past + 1"), (n := Dim("n"), n + 1)])
def test_an_example_of_size_one_that_another_axis_follows(axes):
    def function(past, mask):
        return torch.cat([past, past[:1]]) * mask

    compiled = stepwell.compile(function, (r(1), r(2)), None, [[axis] for axis in axes])
    for past in (1, 2, 9):
        assert_matches(compiled, function, r(past), r(past + 1))


def test_a_range_that_the_model_cannot_serve():
    def function(x):
        return x + torch.arange(50)[: x.shape[0]]

    assert "n in 1 to 50" in stepwell.compile(function, r(9), None, [[Dim("n")]]).stages["import"]
    with pytest.raises(CompileError, match='allows "n" only from 0 to 50'):
        stepwell.compile(function, r(9), None, [[Dim("n", max=60)]])


def test_axes_of_keyword_arguments_and_inputs_left_out():
    def function(x, scale, **more):
        return x * scale + more["y"]

    example = {"x": r(3), "scale": 2, "y": r(3), "unused": r(2)}
    compiled = stepwell.compile(function, (), example, {"x": ["n"], "y": ["n"]})
    assert_matches(compiled, function, **example | {"x": r(5), "y": r(5)})


def test_a_range_reaches_down_to_an_output_of_size_one():
    model = nn.Sequential(nn.Conv1d(1, 4, 10, 5), nn.Conv1d(4, 4, 3, 2), nn.Flatten())
    compiled = stepwell.compile(model, r(2, 1, 99), None, [{0: "batch", 2: "samples"}])
    for batch, samples in ((1, 20), (3, 20), (1, 29), (2, 30)):
        assert_matches(compiled, model, r(batch, 1, samples))
    with pytest.raises(InputError, match="19"):
        compiled(r(1, 1, 19))


@pytest.mark.parametrize(
    ("function", "example"),
    [
        (lambda x: x.split(3), r(5, 2)),  # a longer example would give more parts
        (lambda x: x.chunk(5), r(5, 2)),
        (lambda x: x + torch.ones(4, 3), r(1, 3)),  # and here it would not broadcast
        (lambda x: x + torch.ones(2, 3), r(1, 3)),
    ],
)
def test_the_example_itself_is_always_served(function, example):
    check(function, example, dynamic_shapes=[{0: Dim.AUTO}])
