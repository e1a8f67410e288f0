"""Random mixtures of masks, branches, loops and writes: a test of the memory plan."""

import copy
import random

import pytest
import torch
from checking import compile_and_check
from support import Model, assert_equal_to_rounding, assert_every_op_has_a_source, in_sweep
from torch._higher_order_ops import while_loop

# Each takes two tensors of one shape, and gives a third. They are exact on small whole numbers.
STEPS = (
    lambda x, y: (x - y) % 7 - 3,
    lambda x, y: x + y[y > 0].sum() % 3,
    lambda x, y: x.masked_scatter(y > 0, y[y > 0].flip(0)),
    lambda x, y: x.index_put([y[:, 0] > 0], y[y[:, 0] > 0].sort()[0]),
    lambda x, y: torch.cat([x[x[:, 1] > 0], y]).flip(0).cumsum(0)[torch.arange(x.shape[0])] % 5,
    lambda x, y: x.scatter_add(1, y.long() % 4, y),
    lambda x, y: x.long().gcd(y.long()).float(),
)


def step(rng, depth):
    kind = rng.choice(["plain"] * 3 + ["branch", "loop"] * depth)
    if kind == "plain":
        return rng.choice(STEPS)
    first, second = step(rng, 0), step(rng, 0)
    if kind == "branch":
        return lambda x, y: torch.cond(x.sum() > 0, first, second, (x, y + 0))

    def loop(x, y):
        def body(n, a, b):
            return n + 1, first(b, y) % 5, second(a, b) % 3

        start = torch.tensor(0), x + 0, x - y
        return sum(while_loop(lambda n, *_: n < y[0, 0], body, start)[1:])

    return loop


def program(seed):
    rng = random.Random(seed)
    steps = [(step(rng, 1), rng.randrange(n + 2), rng.randrange(n + 2)) for n in range(4)]
    kept = rng.sample(range(6), 2)

    def body(m, x, y):
        values = [x + m.total, y]
        for function, left, right in steps:
            values.append(function(values[left], values[right]))
        m.total.copy_(values[-1].sum(0) % 3)
        return values[-1], values[-2], *(values[n][values[n] > 0] for n in kept)

    return Model(body, total=torch.zeros(4))


# Seed 4 has a mask, a branch and a loop, and is verified.
@pytest.mark.parametrize("seed", [x if x == 4 else in_sweep(x) for x in range(40)])
def test_a_random_program_matches_eager(seed):
    def inputs(rows, top=4):
        return [torch.randint(-3, top, (rows, 4)).float() for _ in range(2)]

    model = program(seed)
    reference = copy.deepcopy(model)
    compiled, *checked = compile_and_check(model, inputs(5), dynamic_shapes=[({0: "n"},) * 2])
    for call in (inputs(3, top=0), inputs(5), inputs(300), inputs(2), inputs(40)):
        with torch.compiler.set_stance("force_eager"):
            expected = reference(*call)
        for function in (compiled, *checked):
            assert_equal_to_rounding(function(*call), expected)
    assert_every_op_has_a_source(compiled)
    if seed % 4 == 0:
        with torch.compiler.set_stance("force_eager"):
            assert compiled.verify(*inputs(6))
