"""Key-value caches: only new entries are written, and only filled ones are read."""

import copy
import random
import re
from itertools import permutations, product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checking import compile_and_check
from support import NAN, Model, assert_equal_to_rounding, assert_stages_parse_back, check, in_sweep
from torch.fx.experimental.symbolic_shapes import eval_is_non_overlapping_and_dense

import stepwell
from stepwell.compiler.assembly import needs_of
from stepwell.compiler.frontend.shapes.expressions import parse, read_expression
from stepwell.dialects.index import Var, size
from stepwell.lowering.target.cpu import NAMED_TARGETS

r = torch.randn
ROOM = 300
RUNNABLE = [name for name, target in NAMED_TARGETS.items() if not needs_of(target).missing()]


def attend(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def causal(positions, length):
    return torch.arange(length) <= positions[:, None]


def by_positions(m, q, k, v, positions):
    m.keys[:, :, positions], m.values[:, :, positions] = k, v
    return attend(q, m.keys, m.values, m.mask[positions])


def by_index_copy_in_a_stack(m, q, k, v, positions):
    m.stack[1].index_copy_(2, positions, k)
    m.stack[2].index_copy_(2, positions, v)
    return attend(q, m.stack[1], m.stack[2], causal(positions, ROOM))


def by_slices(m, q, k, v, positions):
    start, count = positions[0].item(), k.shape[2]
    torch._check(start >= 0)
    torch._check(start + count <= ROOM)
    m.keys.narrow(2, start, count).copy_(k)
    m.values.narrow(2, start, count).copy_(v)
    filled = (cache.narrow(2, 0, start + count) for cache in (m.keys, m.values))
    return attend(q, *filled, causal(positions, start + count))


def cached(body, fill=0.0):
    shapes = {"keys": (), "values": (), "stack": (3,)}
    caches = {name: torch.full((*more, 1, 2, ROOM, 20), fill) for name, more in shapes.items()}
    return Model(body, mask=torch.ones(ROOM, ROOM, dtype=torch.bool).tril(), **caches)


def step(start, count):
    return r(1, 4, count, 20), *r(2, 1, 2, count, 20), torch.arange(start, start + count)


def compiled_from(model, compile=stepwell.compile):
    return compile(model, step(2, 3), dynamic_shapes=[(*[{2: "seq"}] * 3, {0: "seq"})])


@pytest.mark.parametrize("body", [by_positions, by_index_copy_in_a_stack, by_slices])
def test_a_cache_is_updated_in_place(body):
    model, start = cached(body), 0
    compiled, *checked = compiled_from(model, compile_and_check)
    plan = compiled.stages["plan-memory"]
    assert len(re.findall(r"kernel.scatter .*seq.* in state\[", plan)) == 2
    assert not re.search(rf"kernel.\w+ .*< {ROOM}, .*(arena|state)", plan), "a cache is copied"
    assert_stages_parse_back(compiled, ["update-in-place", "plan-memory", "lower-to-loops"])
    for count in (1, 5, 1, 121, 1, 1, 167, 1, 2):
        inputs, start = step(start, count), start + count
        expected = model(*inputs)
        for function in (compiled, *checked):
            assert_equal_to_rounding(function(*inputs), expected)


def test_the_empty_part_is_not_read_and_state_is_each_functions_own():
    """Beyond a block of keys it holds NaN here, which would show in eager."""
    model = cached(by_positions)
    poisoned = copy.deepcopy(model)
    poisoned.keys[:, :, 128:] = poisoned.values[:, :, 128:] = NAN
    first = compiled_from(poisoned)
    steps, second = [step(0, 9), step(9, 1), step(10, 4)], first.fresh()
    late_alone = copy.deepcopy(model)(*steps[2])
    for inputs in steps:
        assert_equal_to_rounding(first(*inputs), model(*inputs))
    with pytest.raises(stepwell.InputError, match="out of range"):
        second(*step(ROOM - 1, 2))
    assert_equal_to_rounding(second(*steps[2]), late_alone)
    first.reset()
    assert_equal_to_rounding(first(*steps[2]), late_alone)
    assert second._program.weights is first._program.weights


def test_a_refused_call_leaves_the_cache_as_it_was():
    def body(cache, positions, new, table, ids):
        cache[positions] = new
        return cache.sum() + table[ids]

    cache, others = r(9, 4), (torch.tensor([1, 5]), r(2, 4), r(3))
    compiled = stepwell.compile(body, (cache, *others, torch.tensor([2])))
    assert "in input[0]" in re.search(r"kernel.scatter.*", compiled.stages["plan-memory"])[0]
    before = cache.clone()
    with pytest.raises(stepwell.InputError, match="out of range"):
        compiled(cache, *others, torch.tensor([3]))
    assert torch.equal(cache, before)


@pytest.mark.parametrize(
    "body",
    [
        lambda cache, new: cache[1:4].copy_(cache[:3] + new) * 1,
        lambda cache, new: (old := cache.clone(), cache[:3].copy_(new), old * cache)[2],
    ],
)
def test_a_cache_whose_old_entries_are_needed_keeps_them(body):
    ours, new = r(9, 40), r(3, 40)
    theirs = ours.clone()
    compiled = stepwell.compile(body, (ours, new))
    assert_equal_to_rounding((compiled(ours, new), ours), (body(theirs, new), theirs))


def test_written_arrays_that_overlap_are_refused():
    compiled = stepwell.compile(lambda a, b: a.add_(b) * 1, (r(4), r(4)))
    numbers = np.ones(8, np.float32)
    with pytest.raises(stepwell.InputError, match="shares memory"):
        compiled(numbers[3:7], numbers[:4])
    compiled(numbers[4:], numbers[:4])
    assert numbers.tolist() == [1] * 4 + [2] * 4


@pytest.mark.parametrize("seed", [*range(4), *map(in_sweep, range(4, 100))])
def test_decode_attention(seed):
    draw = random.Random(seed)
    groups, sharing = draw.choice([2, 3, 5]), draw.choice([1, 1, 3, 8, 11])
    depth, features = (draw.choice([3, 16, 40, 64, 130]) for _ in range(2))

    def inputs(batch, keys):
        q, keep = r(batch, groups * sharing, 1, depth) * 2, torch.rand(batch, 1, 1, keys) > 0.3
        keep[0, ..., : keys // 2] = keep[1:2] = False
        return q, r(batch, groups, keys, depth), r(batch, groups, keys, features), keep

    shapes = [{0: "batch"}, *[{0: "batch", 2: "keys"}] * 2, {0: "batch", 3: "keys"}]
    target = RUNNABLE[seed % len(RUNNABLE)]
    functions = compile_and_check(attend, inputs(2, 7), dynamic_shapes=shapes, target=target)
    assert ".parts" in functions[0].stages["lower-to-loops"]
    for sizes in [(1, 1), (3, 17), (40, 129), (1, 1700)]:
        expected = attend(*(x := inputs(*sizes)))
        for function in functions:
            assert_equal_to_rounding(function(*x), expected)


def test_one_query_passes_nan_on():
    q, (k, v) = r(1, 3, 1, 8), r(2, 1, 3, 200, 8)
    k[0, 0, 150, 2] = v[0, 1, 3, 5] = NAN
    assert check(F.scaled_dot_product_attention, q, k, v)(q, k, v).isnan().sum() == 9


def test_exports_question_whether_a_slice_is_dense():
    for strides in permutations([1, 2, 6], 3):
        text = f"IsNonOverlappingAndDenseIndicator(a, b, c, {', '.join(map(str, strides))})"
        answer = read_expression(parse(text), lambda name: size(name.id))
        for sizes in product([1, 2, 3], repeat=3):
            values = {Var(name, is_size=True): n for name, n in zip("abc", sizes, strict=True)}
            assert answer.evaluate(values) == eval_is_non_overlapping_and_dense(sizes, strides)
