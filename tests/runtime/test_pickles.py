import copy
import multiprocessing
import operator
import pickle
from collections import namedtuple
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
from small_models import BATCH, net
from support import Model, file_behind

import stepwell


@pytest.fixture(scope="module")
def compiled():
    return stepwell.compile(*net(), dynamic_shapes=BATCH, threads=2)


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickle_gives_the_same_bits(compiled, protocol):
    copied, x = pickle.loads(pickle.dumps(compiled, protocol)), torch.randn(9, 24)
    assert torch.equal(copied(x), compiled(x))
    assert "2 thread(s)" in repr(copied)
    assert copied._program.weights.ctypes.data % 64 == 0


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_it_runs_in_worker_processes(compiled, method):
    batches = [np.random.default_rng(n).normal(size=(n, 24)).astype("f") for n in (1, 5, 4000)]
    expected = list(map(compiled, batches))  # so that a fork finds threads at work
    with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as workers:
        assert all(map(np.array_equal, workers.map(compiled, batches, timeout=60), expected))
        if method == "spawn":
            modules = workers.submit(eval, "list(__import__('sys').modules)").result()
            assert not {"torch", "xdsl"} & set(modules)


def test_a_copy_goes_on_from_the_state_and_its_results_pickle():
    result = namedtuple("Result", "total")
    model = Model(lambda m, x: result(m.total.add_(x) * 1), total=torch.zeros(1))
    (function := stepwell.compile(model, one := torch.ones(1)))(one)
    copied = copy.deepcopy(function)
    results = pickle.loads(pickle.dumps([copied(one), copied(one)]))
    assert list(map(operator.attrgetter("total"), [*results, function(one)])) == [2, 3, 2]


@pytest.mark.parametrize("duplicate", [copy.copy, lambda f: pickle.loads(pickle.dumps(f))])
def test_a_copy_knows_the_first_state(duplicate, tmp_path):
    model = Model(lambda m, x: m.total.add_(x) * 1, total=torch.tensor([10.0]))
    (function := stepwell.compile(model, one := torch.ones(1)))(1234 * one)
    copied = duplicate(duplicate(function))
    copied.save(file := tmp_path / "copied.stepwell")
    assert [f(one) for f in (copied, copied.fresh(), stepwell.load(file))] == [1245, 11, 11]
    copied.reset()
    assert (copied(one), function(one)) == (11, 1245)


def test_weights_that_come_in_a_read_only_buffer_are_used_in_place(compiled, tmp_path):
    compiled.save(file := tmp_path / "net.stepwell")
    loaded, buffers = stepwell.load(file), []
    pickled = pickle.dumps(loaded, 5, buffer_callback=buffers.append)
    copied = pickle.loads(pickled, buffers=buffers)
    assert np.shares_memory(copied._program.weights, loaded._program.weights)


def test_a_mapped_function_maps_its_file_again_unless_that_has_changed(compiled, tmp_path):
    compiled.save(file := tmp_path / "net.stepwell")
    pickled, x = pickle.dumps(stepwell.load(file, mmap=True)), torch.randn(3, 24)
    assert file_behind(pickle.loads(pickled)._program.weights) == str(file)

    data = bytearray(file.read_bytes())
    data[-2000:] = bytes(2000)
    for spoil in (lambda: file.write_bytes(data), file.unlink):
        spoil()
        copied = pickle.loads(pickled)
        assert not file_behind(copied._program.weights)
        assert torch.equal(copied(x), compiled(x))
