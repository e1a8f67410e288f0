"""Judges cases in a child process, which may crash or hang."""

import faulthandler
import os
import signal
from collections.abc import Callable
from itertools import count
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Generic, Self, TypeVar

from verdicts import Verdict

T = TypeVar("T")
PATIENCE_SECONDS, CASES_PER_CHILD = 300, 500


class Isolated(Generic[T]):
    """Call it like `judge`. A child serves until it fails."""

    def __init__(self, judge: Callable[[T], Verdict], patience: float = PATIENCE_SECONDS) -> None:
        self._judge, self._patience = judge, patience
        self._child: tuple[int, Connection] | None = None
        self._served = count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._stop()

    def __call__(self, case: T) -> Verdict:
        if next(self._served) % CASES_PER_CHILD == 0:  # PyTorch keeps a little of each export
            self._stop()
        _, pipe = self._child = self._child or self._start()
        pipe.send(case)
        if not pipe.poll(self._patience):
            self._stop()
            return Verdict("hang", f"no answer in {self._patience} s")
        try:
            return pipe.recv()
        except EOFError:
            status = self._stop()
            return Verdict("crash", (status < 0 and signal.strsignal(-status)) or "the child ended")

    def _start(self) -> tuple[int, Connection]:
        ours, theirs = Pipe()
        if child := os.fork():
            theirs.close()
            return child, ours
        try:
            ours.close()
            faulthandler.disable()
            while True:
                theirs.send(self._judge(theirs.recv()))
        finally:
            os._exit(1)

    def _stop(self) -> int:
        if self._child is None:
            return 0
        (child, pipe), self._child = self._child, None
        os.kill(child, signal.SIGKILL)
        pipe.close()
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
