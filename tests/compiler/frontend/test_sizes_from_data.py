"""Masks, `nonzero` and `.item()`. One compilation meets every count, 0 included."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from support import Model, assert_equal_to_rounding, assert_matches, assert_stages_parse_back, check
from torch import nn

import stepwell
from stepwell import InputError

r = torch.randn


def assign(x):
    y, mask = x.clone(), x > 0
    y[mask] = x[mask].cumsum(0)
    y[mask[:, 0], 1] = 5
    return y


def experts(m, x):
    out, choice = torch.zeros_like(x), x[:, :3].argmax(-1)
    for n, expert in enumerate(m.experts):
        (rows,) = torch.where((choice == n) & (x[:, 0] > 0))
        out.index_add_(0, rows, expert(x[rows]).softmax(-1))
    return out


def first_rows(x):
    count = (x[:, 0] > 0).sum().item()
    return x[:count] * count, x[-count - 1 :], torch.arange(count), count


def selected_in_a_branch(x):
    return torch.cond(x.sum() > 0, lambda x: x[x > 1].sum(), lambda x: x[x < 0].exp().sum(), (x,))


MODELS = {
    "mask": lambda: lambda x: x[x > 0].exp(),
    "two masks alike": lambda: lambda x: x[x > 0] + x.cos()[x > 0],
    "rows and columns": lambda: lambda x: (x[x[:, 0] > 0][:, x[0] > 0], x.t()[:, x[:, 1] > 0]),
    "nonzero": lambda: lambda x: (x.relu().nonzero(), torch.where(x > 0)),
    "masked_select": lambda: lambda x: x[0].masked_select(x > 0),
    "joined": lambda: lambda x: F.pad(torch.cat([x[x > 0], x[0], x[x > 1]]), (1, 2)),
    "padded": lambda: lambda x: F.pad(x[x > 0], (1, 2), value=3),
    "reduced": lambda: lambda x: ((y := x[x > 0]).sum(), y.mean(), y.softmax(0), y.sort()),
    "products": lambda: lambda x: ((y := x[x[:, 0] > 0]) @ y.t(), y.t() @ y),
    "assigned": lambda: assign,
    "experts": lambda: Model(experts, experts=nn.ModuleList(nn.Linear(5, 5) for _ in range(3))),
    "item": lambda: first_rows,
    "float item": lambda: lambda x: (x * (top := x.max().item()), torch.full((2,), top / 2), top),
    "unique": lambda: lambda x: x.round().unique(return_inverse=True, return_counts=True),
    "repeated": lambda: lambda x: x.repeat_interleave(x[:, 0].relu().long(), 0),
    "bincount": lambda: lambda x: x.flatten().relu().long().bincount(),
    "branch": lambda: selected_in_a_branch,
}


@pytest.mark.parametrize("name", MODELS)
def test_every_count(name):
    model = MODELS[name]()
    compiled = check(
        model, r(6, 5), dynamic_shapes=[({0: "n"},) if name == "experts" else {0: "n"}]
    )
    assert_stages_parse_back(compiled)
    for x in (-torch.rand(4, 5), torch.rand(1, 5), r(70, 5), torch.rand(9, 5) * 3, r(2, 5)):
        assert_matches(compiled, model, x)


def test_results_belong_to_the_caller():
    compiled = stepwell.compile(lambda x: x[x > 0], torch.ones(4))
    first = compiled(torch.ones(4))
    compiled(torch.full((4,), 2.0))
    assert first.tolist() == [1] * 4


def test_state_is_written_once_though_the_arena_has_to_grow():
    def body(m, x):
        m.calls.add_(1)
        return torch.arange(x.item()).flip(0).cumsum(0) + m.calls

    model = Model(body, calls=torch.zeros(()))
    compiled, reference = stepwell.compile(model, torch.tensor(3)), copy.deepcopy(model)
    for count in map(torch.tensor, (3, 50_000, 0, 400_000)):
        assert_equal_to_rounding(compiled(count), reference(count))


def test_calls_from_several_threads_find_their_own_sizes():
    compiled, results = stepwell.compile(lambda n: torch.arange(n.item()), torch.tensor(3)), {}

    def work(count):
        results[count] = all(
            compiled(torch.tensor(count)).tolist() == [*range(count)] for _ in range(50)
        )

    threads = [threading.Thread(target=work, args=[count]) for count in (0, 7, 900, 5000)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert list(results.values()) == [True] * 4


@pytest.mark.parametrize(
    ("model", "good", "bad", "message"),
    [
        (lambda x: x[x > 0].max(), [1, 2], [0, 0], r"not to be 0, but got \?count = 0"),
        (lambda x: x[x > 0] + x[x > 1], [2, 2], [1, 2], r"\?count = 2, \?count2 = 1"),
        (lambda x: x.index_put([x > 0], torch.arange(2)), [1, 2], [0, 2], "to agree"),
        (lambda x: x.nonzero().squeeze(), [1, 2], [0, 2], "would change the rank"),
        (lambda x: torch.zeros(x[0].item()), [1, 2], [-1, 2], "not negative"),
        (lambda x: torch.zeros(x.tolist()), [1, 2], [2**40, 2**40], "not enough memory"),
        (lambda x: torch.arange(9)[x[0].item()], [-9, 0], [9, 0], "to lie within"),
        (lambda x: x.repeat_interleave(x), [1, 2], [-1, 2], "can not be negative"),
        (lambda x: x.masked_scatter(x > 0, x[:1]), [0, 2], [1, 2], "than its source holds"),
        (lambda x: x.float().diag().inverse(), [1, 2], [1, 0], "singular"),
    ],
)
def test_data_that_does_not_fit(model, good, bad, message):
    compiled = check(model, torch.tensor(good))
    with pytest.raises(InputError, match=message):
        compiled(torch.tensor(bad))
    assert_matches(compiled, model, torch.tensor(good))


def test_a_count_that_is_compared_with_the_batch_may_be_1():
    def last_marked(x, marks):
        chosen = x[marks]
        torch._check(chosen.shape[0] // x.shape[0] >= 1)
        return chosen.view(x.shape[0], -1, 4)[:, -1]

    x, marks = torch.randn(3, 7, 4), torch.arange(7).expand(3, 7) == 5
    compiled = check(last_marked, x, marks, dynamic_shapes=[{0: "batch"}] * 2)
    assert_matches(compiled, last_marked, x[:1], marks[:1])
