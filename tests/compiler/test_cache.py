import os
import subprocess
import sys
import time
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from small_models import BATCH, net
from support import INF, Model, assert_equal_to_rounding, assert_matches, check
from torch import nn
from torch.export import Dim

import stepwell
from stepwell.compiler.cache import lookup
from stepwell.compiler.cache.folder import Folder
from stepwell.compiler.frontend import entry

Pair = namedtuple("Pair", "first second")
KEYS = [str(n) * 64 for n in range(4)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("STEPWELL_CACHE_SIZE")
    return tmp_path / "cache"


def is_reused(model, *args, **options):
    return check(model, *args, **options)._record.is_reused


def test_a_hit_only_exports_and_tells_the_same_story(tmp_path):
    model, x = net()
    cold = stepwell.compile(model, x, dynamic_shapes=BATCH)
    with patch.object(entry, "import_graph", side_effect=AssertionError):
        warm = stepwell.compile(model, torch.randn_like(x), dynamic_shapes=BATCH, threads=1)
    assert "taken from the cache" in repr(warm)
    assert "taken from the cache" not in repr(cold)
    assert torch.equal(warm(x[:1]), cold(x[:1]))
    assert (dict(warm.stages), warm.remarks) == (dict(cold.stages), cold.remarks)
    for name, stage in cold._record.stages.items():
        assert list(warm._record.stages[name].listing.locations) == list(stage.listing.locations)
    assert warm.verify(x)
    warm.report(tmp_path / "report.html")


def test_another_process_hits_and_several_may_write_at_once(folder):
    code = """import stepwell, torch, small_models
model, x = small_models.net()
f = stepwell.compile(model, x)
torch.testing.assert_close(f(x), model(x))"""
    writers = [
        subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parents[1])
        for _ in range(2)
    ]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert len(list(folder.iterdir())) == 1
    assert is_reused(*net())


def test_a_hit_returns_the_models_own_classes():
    def model(pair):
        return Pair({"sum": pair.first + pair.second}, [pair.first.shape[0], None])

    assert [is_reused(model, Pair(torch.randn(3), torch.randn(3))) for _ in range(2)] == [0, 1]


def test_any_change_to_a_weight_misses():
    constant = torch.randn(4)
    model = Model(lambda m, x: m.fc(x) * m.gain + constant, fc=nn.Linear(4, 4), gain=torch.rand(4))
    x = torch.randn(2, 4)
    assert [is_reused(model, x), is_reused(model, x)] == [False, True]
    for tensor in (model.fc.weight, model.gain, constant):
        tensor.detach().numpy().flat[-1] += 1  # which PyTorch's version counter does not see
        assert not is_reused(model, x)
    model.fc.weight.data = model.fc.weight.data.T
    assert not is_reused(model, x)


def test_any_change_to_the_graph_misses():
    def scaled(x):
        return torch.cond(x.sum() > 0, lambda x: (x * factor).reciprocal(), torch.sin, [x])

    results, x = [], torch.ones(1)
    for factor, example in [(0.0, x), (-0.0, x), (-0.0, x), (-0.0, x.double())]:  # noqa: B007
        function = stepwell.compile(scaled, example)
        results.append((function(example).item(), function._record.is_reused))
    assert results == [(INF, False), (-INF, False), (-INF, True), (-INF, False)]


def test_any_change_to_the_options_or_the_compiler_misses():
    x, limited = torch.randn(3), [{0: Dim("batch", max=9)}]
    for options in [{}, {"disable": "cse"}, *({"dynamic_shapes": s} for s in (BATCH, limited))]:
        assert not is_reused(nn.Tanh(), x, **options)
    assert not stepwell.compile(nn.Tanh(), x, target="aarch64")._record.is_reused
    with patch.object(lookup, "_COMPILER", ("another",)):
        assert not is_reused(nn.Tanh(), x)
    assert is_reused(nn.Tanh(), x)


def test_the_body_of_a_custom_operator_is_part_of_the_key():
    @torch.library.custom_op("test_cache::scale", mutates_args=())
    def scale(x: torch.Tensor) -> torch.Tensor:
        return x * factor

    scale.register_fake(torch.empty_like)
    model, hits = Model(lambda m, x: scale(x)), []
    for factor in (2, 3, 2):  # noqa: B007
        hits.append(is_reused(model, torch.randn(3)))
    assert hits == [False, False, True]


def test_what_the_model_does_at_size_one_is_looked_at_again():
    """Export sees the same graph both times."""

    def model(x):
        return x * (at_one if x.shape[0] == 1 else 2)

    at_one, x = 2, torch.randn(3)
    assert_matches(stepwell.compile(model, x, dynamic_shapes=BATCH), model, x[:1])
    assert is_reused(model, x, dynamic_shapes=BATCH)
    at_one = 5
    assert_matches(stepwell.compile(model, x, dynamic_shapes=BATCH), model, x[:1])
    assert is_reused(model, x, dynamic_shapes=BATCH)
    at_one = 2
    assert_matches(stepwell.compile(model, x, dynamic_shapes=BATCH), model, x[:1])


def test_a_model_whose_first_graph_does_not_take_the_examples_hits_too():
    def model(x):
        return x.squeeze(0) * 2

    hits = [is_reused(model, torch.randn(1, 3), dynamic_shapes=[{0: Dim.AUTO}]) for _ in range(2)]
    assert hits == [False, True]


def test_a_hit_leaves_the_model_alone_and_starts_from_its_state():
    model = Model(lambda m, x: m.total.add_(x.sum(0)) * 1, total=torch.ones(2))
    for expected in (False, True):
        function = stepwell.compile(model, x := torch.ones(3, 2), dynamic_shapes=[tuple(BATCH)])
        assert function._record.is_reused == expected
        assert_equal_to_rounding([function(x), model.total], [x[0] * 4, x[0]])


def test_a_damaged_entry_is_replaced_and_does_not_reach_a_function(folder):
    model, x = nn.Linear(24, 24), torch.randn(2, 24)
    check(model, x)
    warm, (entry,) = check(model, x), folder.iterdir()
    for spoil in (lambda data: data[:-50] + bytes(50), lambda data: data[:500]):
        entry.write_bytes(spoil(entry.read_bytes()))
        assert_matches(warm, model, x)
        assert [is_reused(model, x), is_reused(model, x)] == [False, True]


def test_the_cache_can_be_left_out(folder, tmp_path, monkeypatch):
    check(nn.Tanh(), x := torch.randn(3), cache=False)
    check(nn.Tanh(), x, dump=tmp_path / "dump")
    monkeypatch.setenv("STEPWELL_CACHE_SIZE", "0")
    assert Folder.of_user() is None
    assert not folder.exists()

    monkeypatch.setenv("STEPWELL_CACHE_SIZE", "plenty")
    with pytest.raises(stepwell.CompileError, match="STEPWELL_CACHE_SIZE is 'plenty'"):
        stepwell.compile(nn.Tanh(), x)
    monkeypatch.setenv("STEPWELL_CACHE_SIZE", "1.5 GB")
    folder.touch()
    assert not is_reused(nn.Tanh(), x)


def test_it_lives_in_the_users_cache_folder_which_is_private(tmp_path, monkeypatch):
    monkeypatch.delenv("STEPWELL_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache = Folder.of_user()
    assert cache == Folder(tmp_path / "stepwell", 4 * 10**9)
    assert cache.path.stat().st_mode & 0o777 == 0o700
    cache.write(KEYS[0], {}, {})
    assert cache.read(KEYS[0])
    with patch("os.geteuid", lambda: os.getuid() + 1):
        assert cache.read(KEYS[0]) is None
    cache._file(KEYS[0]).rename(cache._file(KEYS[1]))
    assert cache.read(KEYS[1]) is None


def test_the_entries_used_longest_ago_make_room(tmp_path):
    cache, data = Folder(tmp_path, 7000), {"data": bytes(3000)}
    (notes := tmp_path / "notes.txt").write_bytes(bytes(9000))
    (abandoned := tmp_path / ".a.stepwell-part").touch()
    cache.write(KEYS[0], {}, data)
    cache.write(KEYS[1], {}, data)
    for age, file in enumerate([cache._file(KEYS[1]), cache._file(KEYS[0]), abandoned, notes], 1):
        os.utime(file, (then := time.time() - age * 3600, then))
    assert cache.read(KEYS[0])
    cache.write(KEYS[2], {}, data)
    cache.write(KEYS[3], {}, {"data": bytes(7001)})
    assert set(tmp_path.iterdir()) == {notes, cache._file(KEYS[0]), cache._file(KEYS[2])}


def test_readers_see_whole_entries_while_others_write_and_evict(tmp_path):
    cache = Folder(tmp_path, 250_000)

    def work(seed):
        hits = 0
        for n in np.random.default_rng(seed).integers(4, size=100):
            if (entry := cache.read(KEYS[n])) is None:
                cache.write(KEYS[n], {}, {"data": bytes([n]) * 100_000})
            else:
                hits += 1
                assert entry[1]["data"].tobytes() == bytes([n]) * 100_000
        return hits

    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(work, range(4))) > 20
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= cache.most_bytes
