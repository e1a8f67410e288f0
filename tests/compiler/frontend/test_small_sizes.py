"""A size is served only by a graph that holds for it, whatever the example's data."""

import pytest
import torch
import torch.nn.functional as F
from support import Model, assert_equal_to_rounding, assert_matches
from torch import nn

import stepwell
from stepwell import InputError

r = torch.randn
BATCH, BOTH = [{0: "batch"}], [{0: "batch", 1: "seq"}]


def has_variants(compiled):
    return bool(compiled.variants)


def centred(x):
    return x - x.mean(0) if x.shape[0] > 1 else x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.shape[0] == 1 else x * 3,
        lambda x: centred(x).masked_fill(torch.arange(3) == 0, -1e9)[:, 1:],
        lambda x: centred(x).argmax(1),
        lambda x: x * 2 if x.shape[0] // 4 != 1 else x * 3,
        lambda x: x.amax(0) if x.shape[0] > 16 else x.mean(0),
        lambda x: x + 1 if x.shape[0] > 9 else x + 2 if x.shape[0] > 3 else centred(x),
        lambda x: x * (x.shape[0] - 1 or 7),
    ],
)
def test_a_branch_at_small_sizes_is_compiled_too(function):
    compiled = stepwell.compile(function, torch.zeros(20, 3), None, BATCH)
    assert has_variants(compiled)
    for batch in (1, 2, 3, 4, 7, 8, 10, 16, 17, 50):
        assert_matches(compiled, function, r(batch, 3))


def test_one_size_is_not_blamed_for_what_another_cannot_be():
    def function(x):
        return (x * 2)[:, -5:].neg_()

    compiled = stepwell.compile(function, r(2, 9, 3, 5), None, [{1: "long", 2: "short"}])
    assert_matches(compiled, function, r(2, 5, 1, 5))


def test_ids_that_are_all_alike_hide_no_branch():
    table = nn.Embedding(50, 8)

    def pool(ids):
        return table(ids).amax(1) if ids.shape[1] > 16 else table(ids).mean(1)

    compiled = stepwell.compile(pool, torch.ones(2, 32, dtype=torch.long), None, BOTH)
    for shape in ((2, 8), (1, 1), (1, 17)):
        assert_matches(compiled, pool, torch.randint(50, shape))


def test_only_one_path_may_write_to_an_input():
    def function(x):
        return x.mul_(2) + 1 if x.shape[0] == 1 else x + 1

    compiled = stepwell.compile(function, r(4), None, BATCH)
    for x in (r(1), r(3)):
        ours = x.clone()
        assert_equal_to_rounding((compiled(ours), ours), (function(x), x))


def test_a_branch_that_changes_nothing_costs_nothing():
    def attend(x):
        mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
        is_causal = x.shape[1] > 1 and mask is None
        return F.scaled_dot_product_attention(x, x, x, mask, is_causal=bool(is_causal))[:, :]

    compiled = stepwell.compile(attend, r(2, 5, 4), None, BOTH)
    assert not has_variants(compiled)
    assert "graph.require" not in compiled.stages["import"]
    assert_matches(compiled, attend, r(1, 1, 4))


def test_a_branch_inside_a_small_size_is_found():
    def function(x):
        return x * 5 if x.shape[0] == 1 and x.shape[1] > 100 else x * 2

    compiled = stepwell.compile(function, r(4, 9), None, BOTH)
    for shape in ((1, 1), (1, 100), (2, 101), (1, 101)):
        assert_matches(compiled, function, r(shape))


def test_a_path_may_not_read_what_only_another_stores():
    def body(m, x):
        if x.shape[0] == 1:
            return x + m.last
        m.last = x[-1]
        return x * 1

    model = Model(body)
    model.last = r(3)
    with pytest.raises(InputError, match="compiled for 2 or more"):
        stepwell.compile(model, r(4, 3), None, [tuple(BATCH)])(r(1, 3))


def test_a_slice_that_two_small_sizes_cut_short_together():
    def function(x):
        return x.flatten()[:3] * 2

    compiled = stepwell.compile(function, r(4, 5), None, BOTH)
    for shape in ((1, 3), (3, 1), (2, 2), (1, 2), (2, 1), (1, 1)):
        assert_matches(compiled, function, r(shape))


def test_a_branch_inside_a_cond_is_found():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: centred(x) * 2, torch.sin, [x])

    compiled = stepwell.compile(function, torch.zeros(4, 3), None, BATCH)
    assert_matches(compiled, function, torch.rand(1, 3))


@pytest.mark.parametrize("length", [1, 2])
def test_a_short_example_fixes_no_size(length):
    def function(x):
        return x + x[:, 1:].sum(1, True)

    compiled = stepwell.compile(function, r(3, length), None, [{1: "seq"}])
    for seq in (1, 2, 5):
        assert_matches(compiled, function, r(3, seq))
