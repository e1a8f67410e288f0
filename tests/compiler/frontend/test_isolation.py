"""Compiling leaves the model alone, and all that the model reaches."""

import functools
import logging
import queue
import tempfile
import threading
from contextlib import nullcontext, suppress
from typing import ClassVar

import pytest
import torch
import transformers
from support import Model, assert_matches, check
from torch import nn

import stepwell
from stepwell import CompileError
from stepwell.compiler.frontend.state.isolation import Original

r = torch.randn
MASKS, FEATURES, TOTALS = {}, [], {"sum": torch.zeros(3)}


def are_real(*tensors):
    return {type(tensor) for tensor in tensors} == {torch.Tensor}


@functools.lru_cache
def projection(size):
    return r(size, size)


class Memoising(nn.Module):
    shared: ClassVar = {}

    def __init__(self):
        super().__init__()
        self.own, self.ramp = {}, functools.lru_cache(self.make_ramp)

    def make_ramp(self, n):
        return torch.arange(n)

    @functools.cache  # noqa: B019
    def ones(self, n):
        return torch.ones(n)

    def forward(self, x):
        n = len(x)
        for table in (self.own, self.shared, MASKS):
            if n not in table:
                table[n] = torch.ones(n, n).tril()
            x = table[n] @ x
        return projection(n) @ x + self.ramp(n) + self.ones(n)


def test_no_memo_keeps_a_tensor_of_the_tracer():
    model, x = Memoising().eval(), r(4)
    compiled = stepwell.compile(model, x)
    assert (model.own, model.shared, MASKS) == ({}, {}, {})
    assert are_real(projection(4), model.ramp(4), model.ones(4), model(x))
    assert_matches(compiled, model, x)


def keep_features(module, inputs, output):
    FEATURES.append(output)


def test_the_stores_of_hooks_are_left_alone():
    model, x = nn.Sequential(nn.Linear(4, 6), nn.Tanh()).eval(), r(5, 4)
    seen, outputs = {}, queue.Queue()
    model[0].register_forward_hook(keep_features)
    model[1].register_forward_hook(lambda _, inputs, y: seen.update(hidden=y))
    model.register_forward_hook(functools.partial(lambda put, *_: put(1), outputs.put))
    model(x)
    hidden = seen["hidden"]
    stepwell.compile(model, x).verify(x)
    assert (len(FEATURES), outputs.qsize()) == (1, 1)
    assert seen["hidden"] is hidden


def test_a_failed_compilation_leaves_the_model_alone():
    def body(m, x):
        m.log.append(x)
        m.weight.data = m.weight * 2
        return x if x.sum() > 0 else -x

    model = Model(body)
    model.log, model.weight = [], torch.ones(3)
    with pytest.raises(CompileError):
        stepwell.compile(model, r(3))
    assert (model.log, model.weight.tolist()) == ([], [1, 1, 1])


class Accumulating(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.in_place = in_place

    def forward(self, x):
        TOTALS["sum"] = TOTALS["sum"].add_(x) if self.in_place else TOTALS["sum"] + x
        return TOTALS["sum"] * 2


@pytest.mark.parametrize("in_place", [False, True])
def test_state_in_a_global_is_refused_and_left_alone(in_place):
    with pytest.raises(CompileError, match=r"changes TOTALS\['sum'\]"):
        stepwell.compile(Accumulating(in_place), r(3))
    assert are_real(TOTALS["sum"])
    assert not TOTALS["sum"].any()


@pytest.mark.parametrize("steers", [False, True])
def test_a_counter_in_a_class_is_left_alone(steers):
    class Counted(nn.Module):
        calls = 0

        def forward(self, x):
            Counted.calls += 1
            return -x if steers and Counted.calls > 1000 else x * 2

    with pytest.raises(CompileError, match=r"changes Counted\.calls") if steers else nullcontext():
        stepwell.compile(Counted().eval(), r(3))
    assert Counted.calls == 0


def test_a_hook_that_removes_itself_stays():
    def once(layer, inputs, output):
        handle.remove()

    handle = (layer := nn.Linear(3, 3).eval()).register_forward_hook(once)
    stepwell.compile(layer, r(3))
    assert list(layer._forward_hooks.values()) == [once]


def test_a_model_that_rebuilds_itself_still_runs():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 99}
    blocks = {"block_size": 4, "num_random_blocks": 2, "num_hidden_layers": 1}
    model = transformers.BigBirdModel(transformers.BigBirdConfig(**sizes, **blocks)).eval()
    ids = torch.randint(3, 90, (1, 64))
    expected = model(ids)[0]
    compiled = stepwell.compile(model, ids[:, :8])
    assert torch.equal(model(ids)[0], expected)
    assert_matches(compiled, model, ids[:, :8])


DEFAULT = type("Sentinel", (), {})()


class Resourceful(nn.Module):
    def __init__(self, file):
        super().__init__()
        self.fc, self.file, self.mode = nn.Linear(3, 3), file, DEFAULT
        self.lock, self.local = threading.Lock(), threading.local()
        self.log, self.numbers = logging.getLogger("model"), (n for n in range(3))

    def forward(self, x):
        with self.lock:
            self.local.last = self.fc(x)
            return self.local.last * (2 if self.mode is DEFAULT else 3)


def test_a_model_may_hold_what_cannot_be_copied():
    with tempfile.NamedTemporaryFile() as file:
        model = Resourceful(file).eval()
        compiled = stepwell.compile(model, r(3))
        assert not vars(model.local)
        assert_matches(compiled, model, r(3))
        assert file.write(b"still open") == 10


def test_the_traced_copy_shares_the_weights():
    model = nn.Linear(200, 200)
    with Original(model).copy_to_trace() as copy:
        assert copy.module.weight is not model.weight
        assert copy.module.weight.data_ptr() == model.weight.data_ptr()


def test_a_model_is_served_while_it_is_compiled():
    layer = nn.Linear(8, 8)
    model = Model(lambda m, x: m.first(m.again(x)) * m.gain, first=layer, again=layer, gain=r(8))
    x, stop, outcomes = r(3, 8), threading.Event(), []
    expected = model(x)

    def serve():
        while not stop.wait(0.001):
            outcomes.append(None)
            with suppress(Exception):
                outcomes[-1] = are_real(y := model(x)) and torch.allclose(y, expected)

    server = threading.Thread(target=serve)
    server.start()
    try:
        check(model, x, dynamic_shapes=[({0: "batch"},)])
    finally:
        stop.set()
        server.join()
    assert set(outcomes) == {True}
