"""Recurrent layers, `while_loop`, `scan` and `map`, which become `graph.repeat`."""

import pytest
import torch
from support import Model, assert_matches, assert_stages_parse_back, check, in_sweep
from torch import nn
from torch._higher_order_ops import map as map_items
from torch._higher_order_ops import scan, while_loop

import stepwell

r = torch.randn


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(5, 7, 2, batch_first=True, bidirectional=True, dropout=0.5),
        in_sweep(lambda: nn.LSTM(5, 7, 2, proj_size=3, bias=False)),
        in_sweep(lambda: nn.GRU(5, 19, 2, bidirectional=True)),
        in_sweep(lambda: nn.RNN(5, 7, batch_first=True)),
        lambda: nn.RNN(5, 7, nonlinearity="relu"),
    ],
)
def test_a_recurrent_layer_takes_any_length(layer):
    """The layers in the sweep are quick cases of test_sequences.py."""
    model = layer().eval()
    compiled = check(model, r(1, 4, 5), dynamic_shapes=[{0: "a", 1: "b"}])
    assert_stages_parse_back(compiled)
    for sizes in ((1, 1), (40, 3), (3, 40)):
        assert_matches(compiled, model, r(*sizes, 5))


def test_a_given_state_is_not_overwritten():
    model, state = nn.LSTM(5, 7).eval(), (r(1, 7), r(1, 7))
    before = [part.clone() for part in state]
    check(model, r(6, 5), state)
    assert all(map(torch.equal, state, before))


def test_a_program_that_comes_exported_is_not_unrolled():
    model, x = nn.GRU(5, 7).eval(), r(30, 2, 5)
    compiled = stepwell.compile(torch.export.export(model, (x,)))
    assert_matches(compiled, model, x)
    assert compiled.stages["import"].count("aten.recurrent") == 1


def test_values_that_swap_stay_and_come_from_outside():
    def body(m, x, rounds):
        outside = x.exp()

        def step(n, a, b, kept):
            return n + 1, b.clone(), m.fc(a).tanh() + outside, kept.index_add(0, n[None] % 3, a[:1])

        return while_loop(
            lambda n, *_: n < rounds, step, (rounds * 0, outside + 1, x, x * 2)
        ), outside

    model = Model(body, fc=nn.Linear(4, 4))
    compiled = check(model, r(3, 4), torch.tensor(2))
    assert_stages_parse_back(compiled)
    for rounds in (0, 1, 7):
        assert_matches(compiled, model, r(3, 4), torch.tensor(rounds))


def test_a_loop_in_a_loop():
    def model(x):
        def halve(y):
            return while_loop(lambda y: y.max() > 1, lambda y: (y / 2,), (y,))[0]

        return while_loop(
            lambda n, y: n < 3,
            lambda n, y: (n + 1, halve(y * 5 + x) + y),
            (torch.tensor(0), x.abs()),
        )

    check(model, r(6))


def test_scan_and_map_over_any_length():
    def model(x):
        last, steps = scan(lambda h, item: ((h + item).tanh(), h * 2), x[0] * 0, x)
        return last, map_items(lambda row, by: row.sort()[0] * by, steps, last)

    compiled = stepwell.compile(model, r(5, 3), None, [{0: "n"}])
    assert_stages_parse_back(compiled)
    for length in (2, 9):
        assert_matches(compiled, model, r(length, 3))
