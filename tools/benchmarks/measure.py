"""Measures one workload on every engine, in one process."""

import logging
import multiprocessing
import os
import re
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import resident
import torch
import workloads
from engines import ENGINES, READ_ONNX, Job, Run
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

import stepwell
from stepwell.compiler.inspect.roofs import FmaPeak

TOLERANCE = 1e-4
# Long enough for each engine's workers to stop spinning. Intel's OpenMP takes 0.2 s.
PAUSE_SECONDS = 0.25
BURST_SECONDS = 0.3

T = TypeVar("T")


@dataclass
class Result:
    """One engine on one workload. With a `failure`, the figures are missing."""

    failure: str | None = None
    rounds: list[float] = field(default_factory=list)
    compile_seconds: float = 0
    peak_bytes: int | None = None
    error: float = 0

    @property
    def latency(self) -> float:
        return statistics.median(self.rounds)


@dataclass
class Measurement:
    results: dict[str, Result]
    flops: int = 0
    peak_flops: float = 0

    def lead(self, engine: str) -> float | None:
        """The latency of Stepwell's fastest peer over this engine's."""
        timed = {name: result.latency for name, result in self.results.items() if result.rounds}
        peers = [latency for name, latency in timed.items() if name != "stepwell"]
        return min(peers) / timed[engine] if peers and engine in timed else None


def in_a_fresh_process(function: Callable[..., T], *arguments: Any) -> T:
    """So that no measurement inherits another's caches or memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), be_quiet) as process:
        return process.submit(function, *arguments).result()


def be_quiet() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def measure(workload: str, engines: list[str], threads: int, rounds: int) -> Measurement:
    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder  # every compilation starts cold
        job = Job(*workloads.build(workload), threads, Path(folder))
        results, runs = _set_up(job, engines)
        if "stepwell" not in runs:
            return Measurement(results)

        peak, peaks = FmaPeak(threads), []
        for turn in range(rounds):
            names = list(runs)
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                time.sleep(PAUSE_SECONDS)
                results[name].rounds.append(burst(runs[name]))
            time.sleep(PAUSE_SECONDS)
            peaks.append(peak.flops())
        return Measurement(results, _count_flops(job), statistics.median(peaks))


def _set_up(job: Job, engines: list[str]) -> tuple[dict[str, Result], dict[str, Run]]:
    # Four engines use torch's tracer. Whichever came first would be charged for loading it.
    torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2, 2),)).run_decompositions()
    expected = job.model(*job.inputs).numpy()
    results: dict[str, Result] = {}
    runs: dict[str, Run] = {}
    export_seconds = 0.0
    for name in engines:
        result = results[name] = Result()
        try:
            if name in READ_ONNX:
                export_seconds = export_seconds or job.export_onnx()
                result.compile_seconds = export_seconds
            before, start = resident.reset_peak(), time.perf_counter()
            run = ENGINES[name](job)
            output = np.asarray(run())
            result.compile_seconds += time.perf_counter() - start
            result.peak_bytes = None if before is None else resident.peak() - before
        except stepwell.CompileError as error:
            operators = re.findall(r"^  (.*?), at ", str(error), re.MULTILINE)
            result.failure = f"does not compile: {', '.join(operators) or error}"
            break
        except Exception as error:  # a peer may be missing, or may lack its C++ compiler
            if name == "stepwell":
                raise
            result.failure = f"{type(error).__name__}: {str(error).strip()[:80]}"
            continue
        result.error = float(np.abs(output - expected).max() / np.abs(expected).max())
        if result.error <= TOLERANCE:
            runs[name] = run
        else:
            result.failure = (
                f"WRONG: differs from eager by {result.error:.1e} of the largest output"
            )
    return results, runs


def burst(run: Run, duration: float = BURST_SECONDS) -> float:
    """The median latency of calls made back to back, after one that wakes the workers."""
    run()
    seconds: list[float] = []
    deadline = time.perf_counter() + duration
    while len(seconds) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def _count_flops(job: Job) -> int:
    """Those of the products, the convolutions and attention, as PyTorch counts them."""

    def attention(
        query: torch.Size, key: torch.Size, value: torch.Size, *_: object, **__: object
    ) -> int:
        return sdpa_flop_count(query, key, value)

    on_cpu = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention}
    with FlopCounterMode(display=False, custom_mapping=on_cpu) as counter:
        job.model(*job.inputs)
    return counter.get_total_flops()


def ratio_quartiles(above: Run, below: Run, rounds: int) -> str:
    """One latency over another, from short bursts that take turns to go first."""
    ratios = []
    for turn in range(rounds):
        times = {call: burst(call, 0.05) for call in (above, below)[:: 1 if turn % 2 else -1]}
        ratios.append(times[above] / times[below])
    return quartiles(ratios)


def take_turns(timers: Mapping[T, Callable[[], float]], rounds: int) -> dict[T, np.ndarray]:
    """The seconds that each timer gives in each round. Every other round goes backwards."""
    times = {name: np.empty(rounds) for name in timers}
    for turn in range(rounds):
        for name in list(timers)[:: -1 if turn % 2 else 1]:
            time.sleep(PAUSE_SECONDS)
            times[name][turn] = timers[name]()
    return times


def quartiles(ratios: Iterable[float]) -> str:
    """The median, and in brackets the quartiles."""
    low, middle, high = statistics.quantiles(ratios)
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"
