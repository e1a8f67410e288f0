"""The result of `f.profile`."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...dialects.index import Var
from ...runtime.artifact.files import save_text
from .tables import table

_HEADINGS = "# kernel calls tasks ms share GFLOP/s GB/s source module"


@dataclass(frozen=True)
class KernelProfile:
    number: int
    """The kernel's position in the program."""
    name: str
    """The name of the kernel's function in the IR. Equal kernels share one."""
    source: str
    module: str
    operators: tuple[str, ...]
    calls: int
    seconds: float
    """The total time of its calls in one run of the model. `flops` and `bytes` are totals too."""
    flops: int | None
    """The number of float operations, or None if it differs between the iterations of a loop."""
    bytes: int | None
    tasks: int | None
    """The number of tasks that one call is split into, for the profile's threads."""

    @property
    def gflops_per_second(self) -> float | None:
        return self._rate(self.flops)

    @property
    def gb_per_second(self) -> float | None:
        return self._rate(self.bytes)

    def _rate(self, amount: int | None) -> float | None:
        return None if amount is None or not self.seconds else amount / self.seconds / 1e9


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
    _events: Sequence[Event]
    _sizes: Mapping[Var, int]

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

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
        rows: list[Sequence[str]] = [_HEADINGS.split()]
        total = self.seconds
        for k in sorted(self.kernels, key=lambda kernel: -kernel.seconds):
            rates = (
                "" if x is None else f"{x:.1f}" for x in (k.gflops_per_second, k.gb_per_second)
            )
            time = f"{k.seconds * 1e3:.4f}", f"{k.seconds / (total or 1):.1%}"
            rows.append(
                (
                    str(k.number),
                    k.name,
                    str(k.calls),
                    str(k.tasks or ""),
                    *time,
                    *rates,
                    k.source,
                    k.module,
                )
            )
        return (
            f"{table(rows, '><>>>>>><<')}\n{total * 1e3:.4f} ms in {len(self.kernels)} kernel(s), "
            f"on {self.threads} thread(s), the median of {self.runs} runs"
        )
