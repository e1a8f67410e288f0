"""Times each kernel, with a probe that reads the clock in native code."""

import ctypes
import statistics
import time
from collections.abc import Mapping, Sequence

import numpy as np

from ...dialects.index import Expr, Var
from ...errors import Error
from ...lowering.to_llvm.translation import PROBE
from ...runtime import jit
from ...runtime.forks import new_state_lock
from ...runtime.memory import address_of
from ...runtime.program import Program
from .kernels import operator_of
from .probes import Rehearsal, with_probes
from .profile import Event, KernelProfile, Profile
from .record import Record

FEWEST_RUNS, MOST_RUNS, ENOUGH_SECONDS = 5, 100, 0.5
# Each row of the log is an event and a timespec. Row 0 has the count so far, and the room.
_CLOCK = f"""
@log = global ptr null
declare i32 @clock_gettime(i32, ptr)
define void @{PROBE}(i64 %event, ptr %output) nounwind {{
  %log = load ptr, ptr @log
  %before = load i64, ptr %log
  %count = add i64 %before, 1
  store i64 %count, ptr %log
  %room.at = getelementptr i64, ptr %log, i64 1
  %room = load i64, ptr %room.at
  %fits = icmp ule i64 %count, %room
  br i1 %fits, label %write, label %done
write:
  %row = getelementptr [3 x i64], ptr %log, i64 %count
  store i64 %event, ptr %row
  %time = getelementptr i64, ptr %row, i64 1
  call i32 @clock_gettime(i32 {time.CLOCK_MONOTONIC}, ptr %time)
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
        self._clock = jit.link([_CLOCK], [PROBE, "log"], {})
        probed = with_probes(program, record.loops, record.target)
        self._function = Rehearsal(probed, threads, self._clock[PROBE])
        self._make_room(2 * len(record.kernels))

    def _make_room(self, rows: int) -> None:
        self._log = np.zeros((1 + rows, 3), np.int64)
        self._log[0, 1] = rows
        ctypes.c_void_p.from_address(self._clock["log"]).value = address_of(self._log)

    def profile(self, inputs: Sequence[np.ndarray], state: np.ndarray) -> Profile:
        with self._turn:
            self._run(inputs, state)  # which warms the caches, and grows the arena
            self._make_room(max(int(self._log[0, 0]), 1))
            runs, deadline = [], time.perf_counter() + ENOUGH_SECONDS
            while len(runs) < FEWEST_RUNS or (
                len(runs) < MOST_RUNS and time.perf_counter() < deadline
            ):
                runs.append(self._run(inputs, state))
            sizes = self._function.last_sizes(inputs)
            self._function.free_arenas()

        numbers = runs[0][::2, 0] // 2
        times = np.array(
            [(run[:, 1] - run[:1, 1]) + (run[:, 2] - run[:1, 2]) / 1e9 for run in runs]
        )
        durations = times[:, 1::2] - times[:, ::2]
        kernels = {
            n: self._summary(n, durations[:, numbers == n], sizes)
            for n in np.unique(numbers).tolist()
        }
        totals = durations.sum(1).tolist()
        typical = totals.index(statistics.median_low(totals))
        calls = zip(
            numbers.tolist(), times[typical, ::2].tolist(), durations[typical].tolist(), strict=True
        )
        events = [Event(kernels[n], start, seconds) for n, start, seconds in calls]
        return Profile(list(kernels.values()), self._threads, len(runs), events, sizes)

    def _run(self, inputs: Sequence[np.ndarray], state: np.ndarray) -> np.ndarray:
        self._log[0, 0] = 0
        self._function(*self._function.start_over(inputs, state))
        return self._log[1 : 1 + self._log[0, 0]].copy()

    def _summary(
        self, number: int, durations: np.ndarray, sizes: Mapping[Var, int]
    ) -> KernelProfile:
        kernel, calls = self._record.kernels[number], durations.shape[1]

        def each(work: Expr) -> int | None:
            """Evaluates `work`, or gives None if it needs a data-dependent size that is unknown.

            In a loop, only the last iteration's sizes are known.
            """
            is_unknown = calls > 1 or not sizes.keys() >= set(work.variables)
            return None if work.is_data_dependent and is_unknown else int(work.evaluate(sizes))

        return KernelProfile(
            number=number,
            name=kernel.function,
            source=kernel.sources[0].file_and_line,
            module=kernel.sources[0].module,
            operators=tuple(dict.fromkeys(filter(None, map(operator_of, kernel.sources)))),
            calls=calls,
            seconds=float(np.median(durations.sum(1))),
            flops=each(kernel.flops * calls),
            bytes=each(kernel.bytes * calls),
            tasks=each(kernel.tasks(self._record.target, self._threads)),
        )
