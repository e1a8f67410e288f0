"""torch.cond, which becomes `graph.if`."""

import pytest
import torch
from support import (
    Model,
    assert_matches,
    assert_stages_parse_back,
    check,
    check_effects,
    ops_in,
    randomised,
)
from torch import nn

import stepwell

r = torch.randn


def test_rewrites_and_weights_in_nested_branches():
    def body(m, x, flags):
        def outer(x):
            y = m.norm(m.fc(x))
            z = torch.cond(flags[1], lambda y: m.fc(y).softmax(-1), lambda y: y.clone(), (y,))
            return z, z + y

        first, second = torch.cond(flags[0], outer, lambda x: (x.clone(), m.fc(x)), (x.exp(),))
        return first, m.fc(second)

    model = randomised(Model(body, fc=nn.Linear(5, 5), norm=nn.BatchNorm1d(5)))
    shapes = [({0: "batch"}, None)]
    compiled = check(model, r(3, 5), torch.tensor([True, True]), dynamic_shapes=shapes)
    assert_stages_parse_back(compiled)
    assert not any("norm" in op or "mm" in op for op in ops_in(compiled, "decompose-softmax"))
    for batch, flags in ((1, [True, False]), (40, [False, True]), (7, [True, True])):
        assert_matches(compiled, model, r(batch, 5), torch.tensor(flags))


def test_a_condition_on_sizes():
    def model(x):
        return torch.cond(x.shape[0] > 3, lambda x: x * x.shape[0], torch.cos, (x,))

    compiled = check(model, r(4, 3), dynamic_shapes=[{0: "n"}])
    for rows in (1, 3, 4, 9):
        assert_matches(compiled, model, r(rows, 3))


def test_only_the_branch_taken_checks_its_indices():
    def model(x, i):
        return torch.cond(i.sum() < 9, lambda x, i: x[i], lambda x, i: x[:1] * 0, (x, i))

    compiled = check(model, r(4), torch.tensor([2]))
    assert_matches(compiled, model, r(4), torch.tensor([9]))
    with pytest.raises(stepwell.InputError, match="out of range: 8"):
        compiled(r(4), torch.tensor([8]))


def test_a_result_that_is_written_and_one_that_is_scattered_into():
    def body(m, x):
        index = (x[:1] > 0).long()
        old, new = torch.cond(
            m.total.sum() > 0,
            lambda t: (t.clone(), t.index_fill(0, index, -9)),
            lambda t: (t + 1, t.abs()),
            (m.total,),
        )
        m.total.copy_(new)
        return old, old.index_fill(0, index, 3)

    check_effects(Model(body, total=torch.rand(4)), r(4), calls=4)


def test_an_unsupported_operator_in_a_branch_is_named():
    with pytest.raises(stepwell.CompileError, match=r"airy_ai, at test_branches.py:\d+"):
        stepwell.compile(
            lambda x: torch.cond(x[0] > 0, lambda x: torch.special.airy_ai(x), torch.sin, (x,)),
            r(3),
        )


def test_branches_of_different_shapes():
    def model(x):
        return torch.cond(x.sum() > 0, lambda x: x[:1] * 2, lambda x: x.repeat(2, 1), (x,)).exp()

    compiled = check(model, torch.rand(3, 4), dynamic_shapes=[{0: "n"}])
    assert_stages_parse_back(compiled)
    assert_matches(compiled, model, -torch.rand(5, 4))
