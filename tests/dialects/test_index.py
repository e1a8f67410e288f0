"""Every simplification, and every proof, is held against plain integer arithmetic."""

import itertools
import operator
import random

import pytest

from stepwell.dialects.index import Expr, at_most, axis, flatten, maximum, minimum, size, unflatten

batch, seq = size("batch"), size("seq")
i, j, k = axis("i", batch), axis("j", seq), axis("k", 4)
LEAVES = {"batch": batch, "seq": seq, "i": i, "j": j, "k": k}
POINTS = [
    {"batch": b, "seq": s, "i": i_, "j": j_, "k": k_}
    for b, s in itertools.product([1, 2, 3], [1, 2, 5])
    for i_, j_, k_ in itertools.product(range(b), range(s), range(4))
]
DIVISORS = {
    "2": Expr.of(2),
    "8": Expr.of(8),
    "12": Expr.of(12),
    "seq": seq,
    "4*seq": 4 * seq,
    "seq+1": seq + 1,
}
OPERATORS = {
    "({}+{})": operator.add,
    "({}-{})": operator.sub,
    "({}*{})": operator.mul,
    "min({},{})": minimum,
    "max({},{})": maximum,
}


def random_expression(rng, depth):
    """An Expr, and the same formula as Python source."""
    if depth == 0:
        name, scale = rng.choice(list(LEAVES)), rng.choice([1, 1, 2, 4, -1])
        number = rng.randint(-3, 9)
        return rng.choice(
            [(LEAVES[name] * scale, f"({name}*{scale})")] * 3 + [(Expr.of(number), f"({number})")]
        )
    left, left_text = random_expression(rng, depth - 1)
    if rng.random() < 0.4:
        text = rng.choice(list(DIVISORS))
        return rng.choice(
            [
                (left // DIVISORS[text], f"({left_text}//({text}))"),
                (left % DIVISORS[text], f"({left_text}%({text}))"),
            ]
        )
    right, right_text = random_expression(rng, rng.randrange(depth))
    template = rng.choice(["({}+{})", *OPERATORS])
    return OPERATORS[template](left, right), template.format(left_text, right_text)


@pytest.mark.parametrize("seed", range(10))
def test_simplifications_and_proofs_are_sound(seed):
    rng = random.Random(seed)
    variables = {name: leaf.variables[0] for name, leaf in LEAVES.items()}
    for _ in range(150):
        expr, text = random_expression(rng, rng.randint(1, 4))
        code = compile(text, "", "eval")
        truth = [eval(code, dict(point)) for point in POINTS]
        assert [expr.evaluate({variables[n]: v for n, v in p.items()}) for p in POINTS] == truth, (
            text
        )
        assert not at_most(min(truth) + 1, expr), text
        assert not at_most(expr, max(truth) - 1), text


def test_a_reshape_and_its_inverse_cancel():
    shape = [batch, seq + 1, 3, 4]
    position = axis("p", batch * (seq + 1) * 12)
    assert flatten(unflatten(position, shape), shape) == position
    assert unflatten(flatten([i, j, k], [batch, seq, 4]), [batch, seq, 4]) == (i, j, k)


def test_a_vector_inside_a_head_stays_contiguous():
    lane, vector = axis("lane", 8), axis("vector", 48)
    head, feature = divmod(vector * 8 + lane, 32)
    assert (head.stride(lane), feature.stride(lane)) == (0, 1)
    assert ((vector * 8 + lane) % 12).stride(lane) is None


def test_a_divisor_of_zero_counts_as_one():
    at_two = dict.fromkeys(seq.variables, 2)
    assert [x.evaluate(at_two) for x in divmod(seq, seq // 3)] == [2, 0]


def test_a_reshape_keeps_an_axis_whose_extent_is_a_sum():
    keys = seq + size("known") - 1
    key = axis("key", keys)
    assert unflatten(flatten([i, j, key], [batch, seq, keys]), [batch, seq, keys]) == (i, j, key)
