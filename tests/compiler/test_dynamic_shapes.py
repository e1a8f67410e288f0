import pytest
import torch
from support import assert_matches, assert_stages_parse_back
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


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.shape[0] == 1 else x * 3,
        lambda x: x.squeeze().sum(0),
        lambda x: x[:2] * 2,
        lambda x: x[1],
    ],
)
def test_size_one_is_refused_where_the_graph_does_not_hold(function):
    compiled = stepwell.compile(function, torch.zeros(5, 3), None, [{0: "batch"}])
    assert_matches(compiled, function, r(4, 3))
    with pytest.raises(InputError, match=r"x has 1 at axis 0.*compiled for [23] or more"):
        compiled(r(1, 3))


def test_a_remark_says_why_size_one_is_left_out():
    compiled = stepwell.compile(lambda x: x.squeeze().exp(), r(5, 3), None, [{0: "batch"}])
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
        compiled = stepwell.compile(model, r(6), None, shapes)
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
