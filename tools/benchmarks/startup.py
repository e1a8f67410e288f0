"""Times the way from a new process to a first result, and a compilation that the cache serves."""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np
import torch
import workloads
from engines import Job
from measure import in_a_fresh_process

import stepwell
from stepwell.runtime.threads.quotas import usable_cores

_INPUTS = "import numpy as np; inputs = list(np.load('inputs.npz').values())\n"
_STEPWELL = """import stepwell
stepwell.load("model.stepwell", threads={threads}, {options})(*inputs)"""
_ONNXRUNTIME = """import onnxruntime as ort
ort.disable_telemetry_events()
options = ort.SessionOptions()
options.intra_op_num_threads, options.inter_op_num_threads = {threads}, 1
{setting}
session = ort.InferenceSession("{file}", options, ["CPUExecutionProvider"])
session.run(None, dict(zip((x.name for x in session.get_inputs()), inputs)))"""


def scripts(threads: int) -> dict[str, str]:
    as_it_is = "options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL"
    return {
        "NumPy alone": "",
        "stepwell": _STEPWELL.format(threads=threads, options=""),
        "stepwell, mmap=True": _STEPWELL.format(threads=threads, options="mmap=True"),
        "stepwell, also verify=False": _STEPWELL.format(
            threads=threads, options="mmap=True, verify=False"
        ),
        "onnxruntime": _ONNXRUNTIME.format(threads=threads, setting="", file="model.onnx"),
        "onnxruntime, optimised ahead": _ONNXRUNTIME.format(
            threads=threads, setting=as_it_is, file="optimised.onnx"
        ),
    }


def output_of(script: str, folder: Path) -> bytes:
    return subprocess.check_output([sys.executable, "-c", _INPUTS + script], cwd=folder)


def seconds_of(script: str, folder: Path) -> float:
    start = perf_counter()
    output_of(script, folder)
    return perf_counter() - start


def write_files(workload: str, threads: int, folder: Path) -> None:
    job = Job(*workloads.build(workload), threads, folder)
    np.savez(folder / "inputs.npz", *job.arrays)
    stepwell.compile(job.model, job.inputs, cache=False).save(folder / "model.stepwell")
    job.export_onnx()
    saving = (
        "options.log_severity_level = 3; options.optimized_model_filepath = 'optimised.onnx'\n"
        "options.add_session_config_entry("
        "'session.optimized_model_external_initializers_file_name', 'optimised.data')"
    )
    seconds_of(_ONNXRUNTIME.format(threads=threads, setting=saving, file="model.onnx"), folder)


def first_results(workload: str, threads: int, rounds: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        in_a_fresh_process(write_files, workload, threads, folder := Path(name))
        os.sync()
        times: dict[str, list[float]] = {engine: [] for engine in scripts(threads)}
        for _ in range(rounds):
            for engine, script in scripts(threads).items():
                times[engine].append(seconds_of(script, folder))
    return {engine: statistics.median(seconds) for engine, seconds in times.items()}


def compiling(workload: str, cache: str | None) -> float:
    """Without a cache, it is the export alone."""
    model, inputs = workloads.build(workload)
    compile, start = stepwell.compile, perf_counter()
    if cache is None:
        with torch.no_grad():
            torch.export.export(model, inputs)
    else:
        os.environ["STEPWELL_CACHE_DIR"] = cache
        compile(model, inputs)
    return perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["minilm-s16"])
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(workloads.ALL):
        parser.error(f"no workload {', '.join(sorted(unknown))}")
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be 1 or more")

    # pip does this for an installed package, as it has for the peer.
    compileall.compile_dir(Path(stepwell.__file__).parent, maxlevels=0, quiet=1)
    compileall.compile_dir(Path(stepwell.__file__).parent / "runtime", quiet=1)
    for workload in options.workloads:
        print(f"{workload}: start, first result and exit")
        times = first_results(workload, options.threads, options.rounds)
        for engine, seconds in times.items():
            print(f"  {engine:<30}{seconds * 1e3:8.0f} ms{seconds / times['stepwell']:7.2f}x")
        with tempfile.TemporaryDirectory() as cache:
            cold = in_a_fresh_process(compiling, workload, cache)
            os.sync()
            pairs = [
                [in_a_fresh_process(compiling, workload, x) for x in (None, cache)]
                for _ in range(3)
            ]
        export, warm = np.median(pairs, axis=0)
        print(f"  export {export:.2f} s, warm compile {warm:.2f} s, cold {cold:.2f} s", flush=True)


if __name__ == "__main__":
    main()
