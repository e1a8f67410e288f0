import pytest
import torch
import torch.nn.functional as F
from support import HALVES, Model, assert_matches, check, check_on_and_off, ops_in, remarks_of
from torch import nn

r = torch.randn
PASS = "merge-linears"


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
def test_gate_and_up(dtype):
    layers = {
        "gate": nn.Linear(6, 11),
        "up": nn.Linear(6, 11, bias=False),
        "down": nn.Linear(11, 6),
    }
    model = Model(lambda m, x: m.down(F.silu(m.gate(x)) * m.up(x)), **layers).to(dtype)
    compiled = check_on_and_off(PASS, model, r(2, 3, 6).to(dtype))
    assert ops_in(compiled, PASS).count("linear") == 2
    assert len(remarks_of(compiled, PASS, True)) == 2


@pytest.mark.parametrize("shared_heads", [1, 2, 4])
@pytest.mark.parametrize("dynamic", [False, True])
def test_queries_keys_and_values_keep_their_layouts(shared_heads, dynamic):
    def body(m, x):
        q, k, v = (layer(x).unflatten(-1, (-1, 5)) for layer in (m.q, m.k, m.v))
        return q.transpose(1, 2), k.permute(0, 2, 3, 1), v.transpose(1, 2)

    narrow = {name: nn.Linear(6, 5 * shared_heads) for name in "kv"}
    model, shapes = Model(body, q=nn.Linear(6, 20), **narrow), [({0: "batch", 1: "seq"},)]
    compiled = check(model, r(2, 3, 6), dynamic_shapes=shapes if dynamic else None)
    assert ops_in(compiled, PASS) == ["gemm_permute", "split_with_sizes", "permute"]
    if dynamic:
        assert_matches(compiled, model, r(3, 7, 6))


def test_a_weight_that_is_an_input_stays_apart():
    model = Model(
        lambda m, x, w: (F.linear(x, w), m.a(x), m.b(x)), a=nn.Linear(4, 3), b=nn.Linear(4, 2)
    )
    compiled = check(model, r(5, 4), r(3, 4))
    assert ops_in(compiled, PASS).count("linear") == 2
    assert remarks_of(compiled, PASS, False) == ["its weight or its bias is not constant"]


def test_a_linear_whose_weight_is_the_shared_input_is_no_sibling():
    model = Model(
        lambda m, x, y: (m.a(x), F.linear(y, x), m.b(y)), a=nn.Linear(4, 3), b=nn.Linear(4, 3)
    )
    assert not remarks_of(check(model, r(4, 4), r(4, 4)), PASS, True)
