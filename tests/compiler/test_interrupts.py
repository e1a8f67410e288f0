"""Ctrl-C at each moment when a file is being written."""

import json
import signal
import sys
from contextlib import contextmanager
from itertools import count

import pytest
import torch
from small_models import net
from support import assert_matches

import stepwell
from stepwell.compiler.stages.dump import MANIFEST, Dump

WRITES = {"open", "write", "close", "__exit__", "flush", "fsync", "replace", "chmod", "unlink"}


@contextmanager
def ctrl_c(moment, *files):
    """After so many calls that change a file, from the code in `files`."""

    def watch(frame, event, function):
        if event == "c_return" and function.__name__ in WRITES and is_inside(frame):
            if next(seen) == moment:
                signal.raise_signal(signal.SIGINT)

    def is_inside(frame):
        return frame and (frame.f_code.co_filename.endswith(files) or is_inside(frame.f_back))

    seen, usual = count(), signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)
        assert signal.signal(signal.SIGINT, usual) is signal.default_int_handler


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    "write",
    [lambda f, folder: f.save(folder / "model.stepwell"), lambda f, folder: f.export_c(folder)],
)
def test_the_old_files_stay_or_all_are_new(write, tmp_path):
    old, new = (stepwell.compile(f, torch.ones(3)) for f in (torch.neg, torch.nn.Linear(3, 3)))
    write(new, tmp_path)
    after = contents(tmp_path)
    write(old, tmp_path)
    before, outcomes = contents(tmp_path), []
    for moment in count():
        try:
            with ctrl_c(moment, "runtime/function.py", "compiler/compiled.py"):
                write(new, tmp_path)
            break
        except KeyboardInterrupt:
            outcomes.append([before, after].index(contents(tmp_path)))
        for name, data in before.items():
            (tmp_path / name).write_bytes(data)
    assert set(outcomes) == {0, 1}


@pytest.mark.parametrize("moment", [1, 6, 25, 60, 130])
def test_a_dump_ends_with_a_whole_stage(moment, tmp_path):
    model, x = net()
    with pytest.raises(KeyboardInterrupt), ctrl_c(moment, "compiler/stages/dump.py"):
        stepwell.compile(model, x, dump=tmp_path)
    files = json.loads((tmp_path / MANIFEST).read_text())["files"]
    assert sorted(path.name for path in tmp_path.glob("*.mlir")) == files
    assert all(array.size for array in Dump.at(tmp_path).weights.values())
    assert_matches(stepwell.compile(tmp_path / files[-1]), model, x)


def test_the_cache_gets_a_whole_entry_or_none(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("STEPWELL_CACHE_SIZE", "1G")
    for moment in (0, 2, 5):
        with (
            pytest.raises(KeyboardInterrupt),
            ctrl_c(moment, "runtime/artifact/files.py", "container.py"),
        ):
            stepwell.compile(torch.neg, torch.ones(3))
        assert contents(tmp_path) == {}


def test_a_compilation_after_one_that_was_interrupted_in_export():
    def interrupted(x):
        x = x.sin()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stepwell.compile(interrupted, torch.ones(3))
    assert torch.is_grad_enabled() and type(torch.ones(1) + 1) is torch.Tensor
    model, x = net()
    assert_matches(stepwell.compile(model, x), model, x)
