"""Times each kernel, with a probe that reads the clock in native code."""

import ctypes
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...abi import FAULT_WORDS
from ...dialects.index import Expr, Var
from ...errors import Error
from ...lowering.kernel.rows.tokens import token_counts
from ...lowering.to_llvm.translation import PROBE
from ...runtime import jit
from ...runtime.forks import new_state_lock
from ...runtime.memory import address_of
from ...runtime.program import Program
from .kernels import operator_of
from .probes import Rehearsal, sizes_of, with_probes
from .profile import Event, KernelProfile, Profile
from .record import Record

FEWEST_RUNS, MOST_RUNS, ENOUGH_SECONDS = 5, 100, 0.5
# A row of the log has an event, a timespec, and the data-dependent sizes as they are then. Row 0
# has the count of rows so far, and the room for them.
_EVENT, _SECONDS, _NANOSECONDS, _SIZES = range(4)


def _probe_source(sizes: int) -> str:
    return f"""
@log = global ptr null
declare i32 @clock_gettime(i32, ptr)
define void @{PROBE}(i64 %event, ptr %output, ptr %report) nounwind {{
  %log = load ptr, ptr @log
  %before = load i64, ptr %log
  %count = add i64 %before, 1
  store i64 %count, ptr %log
  %room.at = getelementptr i64, ptr %log, i64 1
  %room = load i64, ptr %room.at
  %fits = icmp ule i64 %count, %room
  br i1 %fits, label %write, label %done
write:
  %row = getelementptr [{_SIZES + sizes} x i64], ptr %log, i64 %count
  store i64 %event, ptr %row
  %time = getelementptr i64, ptr %row, i64 {_SECONDS}
  call i32 @clock_gettime(i32 {time.CLOCK_MONOTONIC}, ptr %time)
  %from = getelementptr i64, ptr %report, i64 {FAULT_WORDS}
  %to = getelementptr i64, ptr %row, i64 {_SIZES}
  %sizes = load [{sizes} x i64], ptr %from
  store [{sizes} x i64] %sizes, ptr %to
  br label %done
done:
  ret void
}}
"""


class Profiler:
    def __init__(self, program: Program, threads: int, record: Record) -> None:
        if record.plan is None:
            raise Error(
                "A profile needs the kernels, and this function was compiled from loops.\n"
                "Compile it from plan-memory or from an earlier stage."
            )
        self._record, self._threads, self._turn = record, threads, new_state_lock()
        self._signature, self._token_counts = program.signature, token_counts(record.plan)
        self._data_sizes = [Var(name, is_size=True) for name in program.build.data_sizes]
        self._probe = jit.link([_probe_source(len(self._data_sizes))], [PROBE, "log"], {})
        probed = with_probes(program, record.loops, record.target)
        self._function = Rehearsal(probed, threads, self._probe[PROBE])
        self._tasks = [kernel.tasks(record.target, threads) for kernel in record.kernels]

    def profile(
        self, inputs: Sequence[np.ndarray], state: np.ndarray, most_runs: int = MOST_RUNS
    ) -> Profile:
        runs = self._timed_runs(inputs, state, most_runs)
        clock = np.array([run[:, _SECONDS:_SIZES] - run[:1, _SECONDS:_SIZES] for run in runs])
        times = clock[..., 0] + clock[..., 1] / 1e9
        starts, durations = times[:, ::2], times[:, 1::2] - times[:, ::2]
        calls, sizes = runs[0][::2], sizes_of(self._signature, inputs)
        numbers = calls[:, _EVENT] // 2
        kernels = {
            n: self._summary(n, durations[:, numbers == n], self._at(calls[numbers == n], sizes))
            for n in np.unique(numbers).tolist()
        }
        totals = durations.sum(1).tolist()
        typical = totals.index(statistics.median_low(totals))
        timed = zip(numbers.tolist(), starts[typical], durations[typical], strict=True)
        events = [Event(kernels[n], float(start), float(seconds)) for n, start, seconds in timed]

        last = {size: int(np.max(x, initial=0)) for size, x in self._at(runs[0], sizes).items()}
        tokens = sum(most.evaluate(last) for most in self._token_counts.values())
        computed = sum(last[count] for count in self._token_counts)
        profiles = list(kernels.values())
        return Profile(profiles, self._threads, len(runs), tokens, computed, events, [last])

    def _timed_runs(
        self, inputs: Sequence[np.ndarray], state: np.ndarray, most: int
    ) -> list[np.ndarray]:
        """The log of each run."""

        def run(room: int) -> np.ndarray:
            log = np.zeros((1 + room, _SIZES + len(self._data_sizes)), np.int64)
            log[0, 1] = room
            ctypes.c_void_p.from_address(self._probe["log"]).value = address_of(log)
            self._function(*self._function.start_over(inputs, state))
            return log

        with self._turn:
            rows = int(run(room=0)[0, 0])  # which also warms the caches, and grows the arena
            logs, deadline = list[np.ndarray](), time.perf_counter() + ENOUGH_SECONDS
            while len(logs) < most and (len(logs) < FEWEST_RUNS or time.perf_counter() < deadline):
                logs.append(run(rows))
            self._function.free_arenas()
        return [log[1 : 1 + log[0, 0]] for log in logs]

    def _at(self, rows: np.ndarray, sizes: Mapping[Var, int]) -> dict[Var, Any]:
        """The call's sizes, and each data-dependent one as it was at these rows of the log."""
        return {**sizes, **dict(zip(self._data_sizes, rows[:, _SIZES:].T, strict=True))}

    def _summary(
        self, number: int, durations: np.ndarray, sizes: Mapping[Var, Any]
    ) -> KernelProfile:
        kernel, calls = self._record.kernels[number], durations.shape[1]

        def over_calls(combine: Any, count: Expr) -> int | None:
            if not sizes.keys() >= set(count.variables):
                return None  # the counter of a loop is not logged
            return int(combine(np.broadcast_to(count.evaluate(sizes), calls)))

        shares = defaultdict[str, float](float)
        for source, share in kernel.shares.items():
            shares[source.file_and_line] += share
        return KernelProfile(
            number=number,
            name=kernel.function,
            function=self._record.title,
            source=kernel.sources[0].file_and_line,
            module=kernel.sources[0].module,
            shares=dict(sorted(shares.items(), key=lambda item: -item[1])),
            operators=tuple(dict.fromkeys(filter(None, map(operator_of, kernel.sources)))),
            schedule=kernel.schedule,
            precision=kernel.precision,
            calls=calls,
            seconds=float(np.median(durations.sum(1))),
            flops=over_calls(np.sum, kernel.flops),
            bytes=over_calls(np.sum, kernel.bytes),
            tasks=over_calls(np.max, self._tasks[number]),
        )
