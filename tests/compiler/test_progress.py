import os
import pty
import select
import sys
import threading

import pytest
import torch
from wrong_passes import Edit

import stepwell
from stepwell.compiler import progress


@pytest.fixture
def terminal():
    screen, device = pty.openpty()
    with open(device, "w") as stream:
        yield stream, screen
    os.close(screen)


def shown(screen, wait):
    return os.read(screen, 1 << 16).decode() if select.select([screen], [], [], wait)[0] else ""


def compile_with(during_a_pass):
    return stepwell.compile(torch.relu, torch.randn(3), passes=[Edit("graph.func", during_a_pass)])


def test_a_long_compilation_shows_its_pass_and_then_clears_the_line(terminal, monkeypatch):
    (stream, screen), seen = terminal, []
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)

    def wait_until_shown(*_):
        while " edit" not in "".join(seen):
            seen.append(shown(screen, 60))
            assert seen[-1] and len(seen) < 1000

    stages = compile_with(wait_until_shown).stages
    assert f"2/{len(stages)} edit" in "".join(seen)
    while rest := shown(screen, 0.2):
        seen.append(rest)
    *_, last, blank, end = "".join(seen).split("\r")
    assert last.startswith("Compiling [") and "\n" not in "".join(seen)
    assert (blank, end) == (" " * len(last), "")


def test_a_short_one_is_silent(terminal, monkeypatch):
    assert progress.QUIET_SECONDS == 2
    monkeypatch.setattr(sys, "stderr", terminal[0])
    monkeypatch.setattr(progress, "QUIET_SECONDS", 3600)
    compile_with(lambda *_: None)
    assert shown(terminal[1], 0.1) == ""


def test_without_a_terminal_a_long_one_is_silent_too(monkeypatch, capfd):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    compile_with(lambda *_: threading.Event().wait(0.3))
    assert capfd.readouterr() == ("", "")
