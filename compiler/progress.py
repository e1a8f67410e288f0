"""One line on a terminal that says how far a long compilation has come."""

import os
import sys
import threading
import time
from contextlib import suppress
from typing import Self

QUIET_SECONDS = 2.0
_REDRAW_SECONDS = 0.1
_BAR = 20


class Progress:
    """The progress line. A thread draws it, since export or LLVM can block us for seconds."""

    def __init__(self, passes: int) -> None:
        self.passes, self._begun, self._current = passes, 0, ""
        self._terminal, self._over = sys.stderr, threading.Event()
        self._drawing = threading.Thread(target=self._draw, daemon=True)

    def begin(self, step: str) -> None:
        self._begun, self._current = self._begun + 1, step

    def __enter__(self) -> Self:
        with suppress(AttributeError, ValueError):  # there is no stream, or it is closed
            if self._terminal.isatty():
                self._drawing.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        if self._drawing.is_alive():
            self._drawing.join()

    def _draw(self) -> None:
        start, wait, line = time.perf_counter(), QUIET_SECONDS, ""
        with suppress(OSError, ValueError):  # the terminal has gone, and the compilation goes on
            while not self._over.wait(wait):
                stages = self.passes + len(("import", "llvm", "asm"))
                bar = "#" * (_BAR * (self._begun - 1) // stages)
                seconds, step = time.perf_counter() - start, f"{self._begun}/{stages}"
                text = f"Compiling [{bar:<{_BAR}}] {seconds:.1f} s, {step} {self._current}"
                # A line that wraps could not be drawn over.
                columns = os.get_terminal_size(self._terminal.fileno()).columns or 80
                line, wait = text.ljust(len(line))[: columns - 1], _REDRAW_SECONDS
                print(f"\r{line}", end="", file=self._terminal, flush=True)
            if line:
                print(f"\r{' ' * len(line)}\r", end="", file=self._terminal, flush=True)
