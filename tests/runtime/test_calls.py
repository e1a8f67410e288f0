import numpy as np
import pytest
import torch
from support import assert_matches, check
from torch import nn
from torch.export import Dim

import stepwell
from stepwell import InputError
from stepwell.lowering.target.cpu import host_architecture

r = torch.randn


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 8)

    def forward(self, input_ids, weights, double=False):
        return self.table(input_ids) * weights[..., None] * (2 if double else 1)


def ids(*shape):
    return torch.randint(0, 50, shape)


@pytest.fixture(scope="module")
def lookup():
    model, axes = Lookup(), {1: Dim("seq", min=1, max=16)}
    return model, stepwell.compile(model, (ids(2, 5), r(2, 5), True), None, [axes, axes, None])


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((ids(2, 5),), {}, r"Expected 3 argument.*got 1\. Missing: weights, double"),
        ((ids(2, 5), r(2, 5), True, 4), {}, "Expected 3 argument.*got 4"),
        ((ids(2, 5), r(2, 5), True), {"mask": 1}, "Not compiled in: mask"),
        ((ids(2, 5), r(2, 5), True), {"weights": 1}, "Given twice: weights"),
        ((ids(2, 5), r(2, 5), False), {}, "double is False, but was compiled as the constant True"),
        (
            (ids(2, 5).int(), r(2, 5), True),
            {},
            "input_ids has dtype int32, but was compiled for int64",
        ),
        ((ids(2, 5), r(2, 5).bfloat16(), True), {}, "weights has dtype bfloat16, but .* float32"),
        ((ids(2, 5), np.ones((2, 5), ">f4"), True), {}, "weights has dtype >f4"),
        ((ids(5), r(2, 5), True), {}, r"input_ids has rank 1 .* rank 2 \(shape \[2, seq\]\)"),
        ((ids(3, 5), r(3, 5), True), {}, "input_ids has 3 at axis 0, but was compiled for 2"),
        (
            (ids(2, 17), r(2, 17), True),
            {},
            r'has 17 at axis 1 \("seq"\), but was compiled for 1 to 16',
        ),
        ((ids(2, 0), r(2, 0), True), {}, "input_ids has 0 at axis 1"),
        ((ids(2, 5), r(2, 6), True), {}, "weights has 6 at axis 1 .* but input_ids has 5"),
        (([[1, 2]], r(2, 5), True), {}, "input_ids must be a tensor .* but got a list"),
        ((ids(2, 5), r(2, 5).to_sparse(), True), {}, "weights must be a dense tensor"),
        ((ids(2, 5), r(2, 5, device="meta"), True), {}, "its device is meta"),
        (
            (torch.tensor([[1, 50], [77, 2]]), r(2, 2), True),
            {},
            r"aten.embedding at test_calls.py:\d+ \(in table\) .* from input_ids "
            ".*: 50, where 0 to 49",
        ),
        ((torch.tensor([[1], [-1]]), r(2, 1), True), {}, ": -1, where 0 to 49"),
        ((torch.tensor([[1], [-(2**63)]]), r(2, 1), True), {}, f": {-(2**63)}, where"),
    ],
)
def test_a_bad_call_is_refused_and_the_function_still_works(lookup, args, kwargs, message):
    model, compiled = lookup
    with pytest.raises(InputError, match=message) as caught:
        compiled(*args, **kwargs)
    assert isinstance(caught.value, ValueError)
    assert isinstance(caught.value, stepwell.Error)
    assert_matches(compiled, model, ids(2, 7), r(2, 7), True)


@pytest.mark.parametrize(
    "function",
    [lambda x, i: x[i], lambda x, i: x.gather(0, i), lambda x, i: x.index_select(0, i)[:1]],
)
def test_every_index_is_checked_against_a_dynamic_size(function):
    compiled = stepwell.compile(function, (r(9), torch.tensor([0, 8])), None, [{0: "n"}, None])
    with pytest.raises(InputError, match=r"from i that is out of range: 8, where -?\d to 4"):
        compiled(r(5), torch.tensor([0, 8]))


def test_nested_arguments_are_checked():
    compiled = check(lambda pair, named: pair[0] + named["x"], (r(2), r(2)), {"x": r(2)})
    for args, message in [
        (((r(2),), {"x": r(2)}), "pair must hold 2 items, but holds 1"),
        ((r(2), {"x": r(2)}), "pair must be a tuple"),
        (((r(2), r(2)), {"y": r(2)}), r"named must be a mapping with the keys \['x'\]"),
        (((r(2), r(3)), {"x": r(2)}), r"pair\[1\] has 3 at axis 0"),
    ]:
        with pytest.raises(InputError, match=message):
            compiled(*args)


def test_inputs_in_any_layout():
    model = nn.Linear(6, 3)
    compiled = stepwell.compile(model, r(6, 4).T)
    layouts = r(4, 6), r(6, 4).T, r(8, 13)[::2, 1::2], r(6).expand(4, 6), r(25)[1:].view(4, 6)
    for x in (*layouts, r(4, 6, requires_grad=True), r(4, 6)._neg_view()):
        assert_matches(compiled, model, x)

    x = r(4, 6)
    unaligned = np.frombuffer(b"\0" + x.numpy().tobytes(), np.float32, offset=1).reshape(4, 6)
    for array in (unaligned, np.asfortranarray(x), x.flip(0).numpy()[::-1]):
        np.testing.assert_array_equal(compiled(array), compiled(x))


def test_outputs_belong_to_the_caller():
    compiled = check(lambda x: (x, y := x.exp(), y, y.view(2, 2)), r(4))
    x = r(4)
    first = compiled(x)
    kept = [output.clone() for output in first]
    second = compiled(r(4))
    torch.testing.assert_close(list(first), kept, rtol=0, atol=0)
    assert len({tensor.data_ptr() for tensor in (x, *first, *second)}) == 9


def test_code_for_another_machine_can_be_read_but_not_run():
    foreign = "aarch64" if host_architecture() == "x86_64" else "x86-64-v3"
    compiled = stepwell.compile(torch.relu, r(4), target=foreign)
    assert "stepwell_main" in compiled.stages["asm"]
    with pytest.raises(stepwell.ArtifactError, match="which this CPU lacks"):
        compiled(r(4))
