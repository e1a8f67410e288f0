"""Measures the memory that compiling and running take, beside ONNX Runtime's. Linux only."""

import argparse
import tempfile
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np
import resident
import torch
import workloads
from engines import ENGINES, READ_ONNX, Job, Run
from live_set import arena_and_live_bytes
from measure import in_a_fresh_process
from startup import output_of, scripts

import stepwell
from stepwell.compiler.compiled import CompiledFunction
from stepwell.runtime.threads.quotas import usable_cores

HEADINGS = (
    "weights",
    "arena",
    "alive",
    "compiling",
    "running",
    "loaded",
    "peer running",
    "peer loaded",
)
_PEAK = "\nprint(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"


@dataclass(frozen=True)
class Usage:
    """In bytes. `compiling` and `running` are on top of PyTorch's model."""

    weights: int
    arena: int
    alive: int
    compiling: int
    running: int
    loaded: int
    """The peak of a new process that opens the engine's file and makes a call."""


def usage(workload: str, engine: str, threads: int) -> Usage:
    _usage("mlp-b1", engine, threads)  # so that the engine's own code is not counted
    return _usage(workload, engine, threads)


def _usage(workload: str, engine: str, threads: int) -> Usage:
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        job = Job(*workloads.build(workload), threads, Path(folder))
        # An export leaves caches behind in PyTorch. They are charged to neither engine.
        if engine in READ_ONNX:
            job.export_onnx()
        else:
            torch.export.export(job.model, job.inputs).run_decompositions()
        if (before := resident.reset_peak()) is None:
            raise SystemExit("This system keeps no peak of resident memory that can be reset.")
        run, function = (
            _with_stepwell(job) if engine == "stepwell" else (ENGINES[engine](job), None)
        )
        compiling = resident.peak() - before
        resident.reset_peak()
        for _ in range(3):
            run()
        weights = sum(parameter.nbytes for parameter in job.model.parameters())
        running = resident.peak() - before
        arena, alive = 0, 0
        if function is not None:
            arena, alive = arena_and_live_bytes(function.stages["plan-memory"])
            function.save(job.folder / "model.stepwell")
        np.savez(job.folder / "inputs.npz", *job.arrays)
        loaded = 1024 * int(output_of(scripts(threads)[engine] + _PEAK, job.folder))
        return Usage(weights, arena, alive, compiling, running, loaded)


def _with_stepwell(job: Job) -> tuple[Run, CompiledFunction]:
    function = stepwell.compile(job.model, job.inputs, threads=job.threads, cache=False)
    return lambda: function(*job.arrays), function


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(workloads.BUILDERS | workloads.WIDER))
    parser.add_argument("--threads", type=int, default=usable_cores())
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(workloads.ALL):
        parser.error(f"no workload {', '.join(sorted(unknown))}")
    if options.threads < 1:
        parser.error("--threads must be 1 or more")

    print(f"{'MB':<20}", *(f"{heading:>13}" for heading in HEADINGS))
    for workload in options.workloads:
        ours = in_a_fresh_process(usage, workload, "stepwell", options.threads)
        figures = astuple(ours)
        if workload not in workloads.LENGTHS:  # the peer would take 10 GB for the longer one
            peer = in_a_fresh_process(usage, workload, "onnxruntime", options.threads)
            figures += peer.running, peer.loaded
        print(f"{workload:<20}", *(f"{figure / 1e6:>13.1f}" for figure in figures), flush=True)


if __name__ == "__main__":
    main()
