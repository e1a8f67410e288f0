"""fold-constants: what depends only on weights and fixed sizes is computed once."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from support import Model, check, check_on_and_off, count_kernels, in_sweep, remarks_of
from torch import nn

import stepwell
from stepwell.compiler.inspect.reference.scalars import FUNCTIONS

FORMULAS = {
    "product": lambda m: m.fc(m.table.softmax(0)),
    "order": lambda m: m.table.sort(0)[0].cumsum(1)[torch.arange(6).flip(0)],
    "waves": lambda m: (torch.arange(6.0)[:, None] / 9 ** torch.linspace(0, 1, 6)).sin(),
    "scatter": lambda m: m.table.index_add(0, m.table.argmax(1), m.table.erf()),
    "inverse": lambda m: torch.linalg.inv(m.table + 9 * torch.eye(6)),
    "halves": lambda m: m.table.bfloat16().exp().half().sqrt().float(),
}


def model_of(body):
    return Model(body, fc=nn.Linear(6, 6), table=torch.randn(6, 6))


@pytest.mark.parametrize("name", [in_sweep(x) if x == "inverse" else x for x in FORMULAS])
def test_any_formula_of_weights_becomes_a_weight(name):
    model = model_of(lambda m, x: x + FORMULAS[name](m))
    compiled = check_on_and_off("fold-constants", model, torch.randn(6, 6))
    assert count_kernels(compiled) == 1 and remarks_of(compiled, "fold-constants", applied=True)


def test_a_fused_multiply_add_rounds_once():
    x, y = np.random.default_rng(0).standard_normal((2, 99))
    exact = [float(Fraction(a) * Fraction(b) - Fraction(a * b)) for a, b in zip(x, y, strict=True)]
    assert FUNCTIONS["math.fma"](x, y, -x * y).tolist() == exact


def test_what_changes_between_calls_is_not_folded():
    def body(m, x):
        m.table.add_(1)
        return x + m.table.tanh(), m.fc.bias + torch.rand(6)

    model, x = model_of(body), torch.randn(6, 6)
    compiled, start = stepwell.compile(model, (x,)), model.table.clone()
    (_, noise), (second, other_noise) = compiled(x), compiled(x)
    torch.testing.assert_close(second, x + (start + 2).tanh())
    assert not torch.equal(noise, other_noise)


def test_a_constant_output_is_the_callers_own():
    compiled = check(model := model_of(lambda m, x: m.table.exp()), x := torch.ones(1))
    compiled(x).zero_()
    torch.testing.assert_close(compiled(x), model.table.exp())


def test_a_constant_index_out_of_range_fails_only_the_calls_that_take_its_branch():
    def body(m, x):
        return torch.cond(x.sum() > 0, lambda: m.table[m.far].exp(), lambda: m.table[:1].tanh())

    model = Model(body, table=torch.randn(6, 6), far=torch.tensor([6]))
    compiled = check(model, -torch.ones(2))
    with pytest.raises(stepwell.InputError, match="index"):
        compiled(torch.ones(2))
