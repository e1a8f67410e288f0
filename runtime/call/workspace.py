"""The memory of one call in progress. It is kept for later calls."""

import ctypes
from ctypes import addressof

from ...abi import ARENA, CAPACITY, REPORT
from ..memory import address_of, allocate

# Before the frame, `stepwell_enter` finds the function and the stack to call it on.
ENTRY_WORDS = 2
# Kernels keep up to 3 MB there. Only the pages that they touch take memory.
STACK_BYTES = 4 << 20
# An arena of up to this size is kept as long as its function.
SMALL_ARENA_BYTES = 32 << 20
RECENT_CALLS = 100


class Workspace:
    def __init__(self, main: int, words: int, report_words: int, has_stack: bool) -> None:
        self._call = (ctypes.c_int64 * (ENTRY_WORDS + words))(main)
        self.address = addressof(self._call)
        self.frame = (ctypes.c_int64 * words).from_buffer(self._call, 8 * ENTRY_WORDS)
        self.report = (ctypes.c_int64 * report_words)()
        self.frame[REPORT] = addressof(self.report)
        if has_stack:
            self._stack = allocate(STACK_BYTES, may_be_huge=False)
            self._call[1] = address_of(self._stack) + STACK_BYTES
        self.make_room(0)

    def make_room(self, arena_bytes: int) -> None:
        self.arena = allocate(0)  # under a cap, the old one may have to go first
        self.arena = allocate(arena_bytes)
        self.frame[ARENA], self.frame[CAPACITY] = address_of(self.arena), arena_bytes


class ArenaTrimmer:
    """Keeps a function's large arenas only while its calls go on needing them.

    A call that needs twice as much as any recent one frees its arena when it ends. A second one of
    that size keeps it, until `RECENT_CALLS` in a row have needed less than half. Calls from several
    threads may miscount, which only moves the moment at which memory is freed.
    """

    def __init__(self) -> None:
        self.recent_peak, self._calls_since_peak = 0, 0

    def trim(self, workspace: Workspace, needed: int, idle: list[Workspace]) -> None:
        """Free oversized arenas, after a call of `needed` bytes and before `workspace` is idle."""
        if needed > max(SMALL_ARENA_BYTES, self.recent_peak // 2):
            if needed > 2 * self.recent_peak:
                workspace.make_room(0)
            self.recent_peak, self._calls_since_peak = max(self.recent_peak, needed), 0
            return
        self._calls_since_peak += 1
        if self._calls_since_peak >= RECENT_CALLS:
            self.recent_peak = 0
            workspace.make_room(0)
            idle.clear()
