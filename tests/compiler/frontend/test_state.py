"""State that a model keeps outside of its buffers is carried, or refused."""

import copy
import itertools
import random
import time
from collections import deque, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from support import Model, assert_equal_to_rounding, assert_stages_parse_back
from torch import nn

import stepwell
from stepwell import CompileError

r = torch.randn
Pair = namedtuple("Pair", "first second")


@dataclass(slots=True)
class Memory:
    total: torch.Tensor


def holding(body, state, **parts):
    model = Model(body, **parts)
    model.state = state
    return model


def check_stream(model, shape=(3,), calls=5):
    """Eager runs on the model itself, so it also shows that compiling has left that alone."""
    compiled = stepwell.compile(model, r(shape))
    for x in r(calls, *shape):
        with torch.no_grad():
            assert_equal_to_rounding(compiled(x), model(x))
    return compiled


def recurrent(m, x):
    y, m.state = m.rnn(x, m.state)
    return y


def in_a_list(m, x):
    m.state[1], m.state[0] = m.state[0], m.state[1] + x
    return m.state[1]


def in_a_dict(m, x):
    m.state["layers"][0] = m.state["layers"][0] * 0.5 + x
    return m.state["layers"][0] * m.state["gain"]


def in_a_deque(m, x):
    oldest = m.state[0]
    m.state.append(x)
    return oldest


def in_an_object(m, x):
    m.state.total = m.state.total + x
    return m.state.total * 2


def in_an_attribute(m, x):
    m.state = m.state + x
    return m.state * 2


def in_a_named_tuple(m, x):
    m.state = Pair(m.state.second + x, m.state.first * 0.5)
    return m.state.first * 1


def in_place(m, x):
    m.state[0][1:].add_(x[1:])
    return m.state[0] * m.state[1]


def through_data(m, x):
    m.state.data.add_(x)
    return m.state * 2


@pytest.mark.parametrize(
    ("body", "state"),
    [
        (in_a_list, lambda: [r(3), r(3)]),
        (in_a_list, lambda: [r(3)] * 2),
        (in_a_dict, lambda: {"layers": [r(3)], "gain": r(3)}),
        (in_a_deque, lambda: deque(r(3, 3), maxlen=3)),
        (in_an_object, lambda: SimpleNamespace(total=r(3))),
        (in_an_object, lambda: Memory(r(3))),
        (in_an_attribute, lambda: r(3)),
        (in_a_named_tuple, lambda: Pair(r(3), r(3))),
        (in_place, lambda: (r(3), r(3))),
        (in_place, lambda: [r(3)] * 2),
        (in_place, lambda: list(r(2, 3))),
        (through_data, lambda: r(3)),
    ],
)
def test_a_tensor_is_carried_wherever_it_is_kept(body, state):
    check_stream(holding(body, state()))


def test_the_state_of_an_lstm_works_as_a_buffer_does():
    model = holding(recurrent, (r(1, 1, 4), r(1, 1, 4)), rnn=nn.LSTM(3, 4))
    x, start = r(2, 1, 3), copy.deepcopy(model)
    assert stepwell.compile(model, x).verify(x)
    compiled = check_stream(model, x.shape)
    assert_stages_parse_back(compiled, ["import"])
    compiled.reset()
    assert_equal_to_rounding(compiled(x), start(x).detach())


def test_state_that_starts_as_a_parameter_leaves_that_as_it_is():
    def body(m, x):
        m.state[0] = m.state[0] + x
        return m.state[0] * m.fc.bias

    layer = nn.Linear(3, 3)
    check_stream(holding(body, [layer.bias], fc=layer))


def test_a_function_carries_the_state_in_its_closure():
    total = r(3)

    def accumulate(x):
        nonlocal total
        total = total + x
        return total * 2

    check_stream(accumulate)


def from_none(m, x):
    m.state = x if m.state is None else m.state + x
    return m.state * 2


def growing(m, x):
    m.state.append(x)
    return torch.stack(m.state).mean(0)


def delayed(m, x):
    m.state.append(x)
    return m.state[-40] if len(m.state) >= 40 else x


def delayed_by_nones(m, x):
    m.state.append(x)
    return x if m.state[0] is None else m.state[0] * 1


def offset(m, x):
    m.state += x.shape[0]
    return x + torch.arange(99.0)[m.state - 3 : m.state]


def warming_up(m, x):
    m.state += 1
    return x * 2 if m.state > 1000 else x


def stepping_slowly(m, x):
    m.state += 1
    return x * (1 + m.state // 1000)


def toggling(m, x):
    m.state = not m.state
    return x if m.state else -x


def first_input(m, x):
    return x - m.state.setdefault("first", x)


def counting_in_numpy(m, x):
    m.state += 1
    return x * float(m.state[0])


@pytest.mark.parametrize(
    ("body", "state"),
    [
        (from_none, None),
        (growing, []),
        (delayed, []),
        (delayed_by_nones, deque([None] * 4, maxlen=4)),
        (offset, 0),
        (warming_up, 0),
        (stepping_slowly, 0),
        (toggling, False),
        (first_input, {}),
        (counting_in_numpy, np.zeros(1)),
        (lambda m, x: torch.from_numpy(m.state).add_(x).argmax(), np.zeros(3, np.float32)),
        (lambda m, x: x * (next(m.state) // 1000), itertools.count()),
        (lambda m, x: x + 1e-9 * m.state.random(), random.Random(0)),
    ],
)
def test_state_that_cannot_be_carried_is_refused_by_name(body, state):
    with pytest.raises(CompileError, match=r"changes state\b.*\n.*pass the state in"):
        stepwell.compile(holding(body, state), r(3))


def test_a_key_value_cache_that_grows_is_refused():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    llama = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    cache = transformers.DynamicCache(config=llama.config)
    model = holding(lambda m, x: m.llama(x, past_key_values=m.state)[0], cache, llama=llama)
    with pytest.raises(CompileError, match=r"changes .*state\.layers\[0\]\.keys"):
        stepwell.compile(model, torch.randint(9, (1, 5)))
    assert cache.get_seq_length() == 0


def memoised(m, x):
    if len(x) not in m.state:
        m.state[len(x)] = torch.ones(len(x), len(x)).tril_() * m.gain
    return m.state[len(x)] @ x


def built_once(m, x):
    if m.state is None:
        m.state = torch.tensor([1.0, 2, 3]).cumsum(0)
    return m.state * x


def counting(m, x):
    m.state["calls"] += 1
    m.state["rows"] += x.shape[0]
    m.state["last"] = time.perf_counter()
    return x * m.gain


def logging_now_and_then(m, x):
    m.state += 1
    if m.state % 100 == 0:
        m.note = f"{m.state:,} calls"
    return x * m.gain


def recording(m, x):
    m.state.append(y := x * m.gain)
    m.last = y.exp()
    return y


@pytest.mark.parametrize(
    ("body", "state"),
    [
        (memoised, {}),
        (built_once, None),
        (counting, {"calls": 0, "rows": 0}),
        (logging_now_and_then, 0),
        (recording, []),
    ],
)
def test_state_that_changes_no_result_compiles(body, state):
    assert "graph.state" not in check_stream(holding(body, state, gain=r(3))).stages["import"]


def test_carried_state_beside_a_counter_and_a_table():
    def body(m, x):
        m.calls += 1
        m.total.add_(x)
        m.hidden[0] = m.hidden[0] * 0.5 + memoised(m, m.total)
        return m.hidden[0] + x

    model = holding(body, {}, gain=r(3), total=r(3))
    model.calls, model.hidden = 0, [r(3)]
    check_stream(model)


def test_a_table_that_is_made_from_carried_state_is_refused():
    def body(m, x):
        m.state = m.total * 1 if m.state is None else m.state
        return m.total.add_(x) * m.state

    with pytest.raises(CompileError, match="changes state"):
        stepwell.compile(holding(body, None, total=r(3)), r(3))


def growing_table(make):
    def body(m, x):
        if m.state is None or m.state.shape[0] < x.shape[0]:
            m.state = make(x.shape[0])
        return x * m.state[: x.shape[0]]

    return body


def table_for_the_last_shape(m, x):
    if m.state is None or x.shape != m.state:
        m.state, m.table = x.shape, torch.arange(x.shape[0]) / x.shape[0]
    return x * m.table


def table_for_the_longest(m, x):
    if x.shape[0] > (m.state or 0):
        m.state, m.table = x.shape[0], torch.arange(x.shape[0]).cos()
    m.position += x.shape[0]
    return x * m.table[: x.shape[0]] + m.position


@pytest.mark.parametrize(
    "body",
    [
        growing_table(lambda n: torch.arange(n).sin()),
        table_for_the_last_shape,
        table_for_the_longest,
    ],
)
def test_a_table_may_follow_a_dynamic_size(body):
    model = holding(body, None, position=r(1))
    compiled = stepwell.compile(model, r(5), dynamic_shapes=[({0: "n"},)])
    for x in (r(3), r(1), r(9), r(4)):
        assert_equal_to_rounding(compiled(x), model(x))


def first_size(m, x):
    m.state = m.state or x.shape[0]
    return x + m.state // 100


def first_size_in_a_tensor(m, x):
    m.state = torch.ones(()) * x.shape[0] if m.state is None else m.state
    return (x / m.state).argmax()


@pytest.mark.parametrize(
    "body", [first_size, first_size_in_a_tensor, growing_table(lambda n: torch.arange(n) / n)]
)
@pytest.mark.parametrize("most", [5, None])
def test_a_result_that_depends_on_earlier_sizes_is_refused(body, most):
    shapes = [({0: torch.export.Dim("n", max=most)},)]
    with pytest.raises(CompileError, match="changes state, and a later call"):
        stepwell.compile(holding(body, None), torch.zeros(5), dynamic_shapes=shapes)
