"""The result of `f.profile`."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ...dialects.index import Var
from ...runtime.artifact.files import save_text
from .tables import table

# The table names each line that has so much of a kernel's work.
_LEAST_SHARE_SHOWN = 0.1


@dataclass(frozen=True)
class KernelProfile:
    number: int
    """The kernel's position in its compiled function."""
    name: str
    """What it does, and a number. Equal kernels share a name, and the code under it in the IR."""
    function: str
    """The compiled function that it belongs to."""
    source: str
    """The line with the most work in it. `module` is the submodule that ran that line."""
    module: str
    shares: Mapping[str, float]
    """The estimated part of its time that each line has, the largest first."""
    operators: tuple[str, ...]
    schedule: str
    precision: str
    calls: int
    seconds: float
    """The total time of its calls. `flops` and `bytes` are totals too."""
    flops: int | None
    """The number of float operations, or None if it depends on the counter of a loop."""
    bytes: int | None
    tasks: int | None
    """The most tasks that one call is split into, for the profile's threads."""

    @property
    def gflops_per_second(self) -> float | None:
        return self._rate(self.flops)

    @property
    def gb_per_second(self) -> float | None:
        return self._rate(self.bytes)

    def _rate(self, amount: int | None) -> float | None:
        return None if amount is None or not self.seconds else amount / self.seconds / 1e9

    def __add__(self, later: KernelProfile) -> KernelProfile:
        def total(mine: int | None, theirs: int | None) -> int | None:
            return None if mine is None or theirs is None else mine + theirs

        return replace(
            self,
            calls=self.calls + later.calls,
            seconds=self.seconds + later.seconds,
            flops=total(self.flops, later.flops),
            bytes=total(self.bytes, later.bytes),
            tasks=max(self.tasks or 0, later.tasks or 0) or None,
        )


@dataclass(frozen=True)
class Event:
    kernel: KernelProfile
    start: float
    seconds: float


@dataclass(frozen=True, repr=False)
class Profile:
    """The time of each kernel. It prints as a table, with the slowest kernel first."""

    kernels: Sequence[KernelProfile]
    """The kernels that ran, in the program's order. Each time is the median over the runs."""
    threads: int
    runs: int
    tokens: int
    """The positions of the batches whose padding is skipped, or 0 if there are none."""
    computed_tokens: int
    _events: Sequence[Event]
    _sizes: Sequence[Mapping[Var, int]]
    """The dynamic sizes of each call."""

    @staticmethod
    def joined(profiles: Sequence[Profile]) -> Profile:
        """The sum of the profiles of calls that were made one after another."""
        kernels, events, start = dict[tuple[str, int], KernelProfile](), list[Event](), 0.0
        for profile in profiles:
            for kernel in profile.kernels:
                key = kernel.function, kernel.number
                kernels[key] = kernels[key] + kernel if key in kernels else kernel
            events += (replace(event, start=start + event.start) for event in profile._events)
            start = events[-1].start + events[-1].seconds if events else 0
        return Profile(
            list(kernels.values()),
            max(profile.threads for profile in profiles),
            min(profile.runs for profile in profiles),
            sum(profile.tokens for profile in profiles),
            sum(profile.computed_tokens for profile in profiles),
            events,
            [sizes for profile in profiles for sizes in profile._sizes],
        )

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    @property
    def caption(self) -> str:
        """What was measured, and how."""
        calls = len(self._sizes)
        how = f"the sum of {calls} calls" if calls > 1 else f"the median of {self.runs} runs"
        padding = f"; {self.computed_tokens} of {self.tokens} tokens were computed"
        return (
            f"{self.seconds * 1e3:.4f} ms in {len(self.kernels)} kernel(s), "
            f"on {self.threads} thread(s), {how}{padding if self.tokens else ''}"
        )

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the run of median length, for ui.perfetto.dev or chrome://tracing."""
        events = [
            {
                "name": event.kernel.name,
                "cat": "kernel",
                "ph": "X",
                "pid": 0,
                "tid": 0,
                "ts": event.start * 1e6,
                "dur": event.seconds * 1e6,
                "args": {
                    "kernel": event.kernel.number,
                    "source": event.kernel.source,
                    "module": event.kernel.module,
                    "operators": ", ".join(event.kernel.operators),
                    "GFLOP/s": event.kernel.gflops_per_second,
                    "GB/s": event.kernel.gb_per_second,
                },
            }
            for event in self._events
        ]
        save_text(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))

    def __repr__(self) -> str:
        headings = "# kernel schedule type calls tasks ms share GFLOP/s GB/s source module function"
        slowest_first = sorted(self.kernels, key=lambda kernel: -kernel.seconds)
        rows = [headings.split(), *(_row(kernel, self.seconds or 1) for kernel in slowest_first)]
        columns = len(rows[0]) - (len({kernel.function for kernel in self.kernels}) < 2)
        text = table([row[:columns] for row in rows], "><<<>>>>>><<<"[:columns])
        return f"{text}\n{self.caption}"


def _row(k: KernelProfile, total: float) -> list[str]:
    rates = ("" if x is None else f"{x:.1f}" for x in (k.gflops_per_second, k.gb_per_second))
    lines = [k.source, *(line for line, share in k.shares.items() if share >= _LEAST_SHARE_SHOWN)]
    return [
        *(str(k.number), k.name, k.schedule, k.precision, str(k.calls), str(k.tasks or "")),
        *(f"{k.seconds * 1e3:.4f}", f"{k.seconds / total:.1%}", *rates),
        *(",".join(dict.fromkeys(lines)), k.module, k.function),
    ]
