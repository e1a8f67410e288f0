import itertools

import pytest
import torch
from support import Model, check, check_effects, check_on_and_off, ops_in, remarks_of
from torch import nn

r = torch.randn
PASS = "remove-aliases"


def identities(x):
    y = torch.ops.aten.alias(x).detach().clone().view(x.shape).expand_as(x)[:, :99].t().t()
    return torch.empty_like(y).copy_(y.to(y.dtype, copy=True).squeeze(0).chunk(1)[0])


def test_identities_in_submodules():
    inner = nn.Sequential(nn.Dropout(), Model(lambda m, x: identities(x)), nn.Dropout1d())
    model = nn.Sequential(nn.Identity(), inner, nn.ReLU()).eval()
    assert ops_in(check_on_and_off(PASS, model, r(3, 4)), PASS) == ["relu"]


def test_identities_in_branches():
    def model(x):
        return torch.cond(x.sum() > 0, lambda x: identities(x).exp(), torch.clone, (x,)).relu()

    for sign in (1, -1):
        compiled = check_on_and_off(PASS, model, torch.rand(3, 4) * sign)
        assert ops_in(compiled, PASS) == ["sum", "gt", "exp", "relu"]


def test_views_that_keep_the_type_but_move_elements():
    compiled = check(lambda x: (x.t() + 0, x.double().float() + 0, x[:1].expand(3, 3) + 0), r(3, 3))
    assert not remarks_of(compiled, PASS, True)


def test_a_copy_that_a_write_could_tell_stays():
    def swap(a, b):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)
        return old[1:]

    compiled = check_effects(swap, r(4), r(4))
    assert "aten.clone keeps a value that a write replaces" in remarks_of(compiled, PASS, False)


def test_a_copy_that_is_read_before_the_write_goes():
    def model(x):
        old = x.clone()
        return x.mul_(2) + old

    assert "clone" not in ops_in(check_effects(model, r(4)), PASS)


@pytest.mark.parametrize("disable", [[], [PASS]])
def test_returned_clones_share_memory_with_nothing(disable):
    def body(m, x):
        y = x.exp()
        return (
            x.clone(),
            x[1:].clone()[0],
            m.w.clone(),
            y,
            y.clone(),
            y.clone().t(),
            x.sin().clone(),
        )

    x = r(3, 4)
    compiled = check(Model(body, w=r(4)), x, disable=disable)
    first = compiled(x)
    expected = [result.clone() for result in first]
    for a, b in itertools.combinations([x, *first], 2):
        assert a.untyped_storage().data_ptr() != b.untyped_storage().data_ptr()
    for result in first:
        result.zero_()
    torch.testing.assert_close(list(compiled(x)), expected, rtol=0, atol=0)
    if not disable:
        assert ops_in(compiled, PASS).count("clone") == 5
