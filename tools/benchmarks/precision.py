"""Small weights: Stepwell's precisions beside ONNX Runtime's dynamic quantisation."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import workloads
from engines import Job, Run, onnx_session
from measure import PAUSE_SECONDS, burst, in_a_fresh_process

import stepwell
from stepwell.lowering.target.cpu import host
from stepwell.runtime.threads.quotas import usable_cores


def with_stepwell(job: Job) -> Iterator[tuple[str, Run, Path]]:
    for precision in ("f32", "bf16", "int8"):
        options = {"threads": job.threads, "precision": precision, "cache": False}
        function = stepwell.compile(job.model, job.inputs, **options)
        function.save(file := job.folder / f"{precision}.stepwell")
        yield f"stepwell {precision}", lambda f=function: f(*job.arrays), file


def with_onnxruntime(job: Job) -> Iterator[tuple[str, Run, Path]]:
    """As exported, and after its optimiser for transformers, with one scale or one a channel."""
    import onnx
    from onnxruntime.quantization import quant_pre_process, quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    for module in job.model.children():
        if hasattr(module, "set_attn_implementation"):  # it runs that export faster
            module.set_attn_implementation("eager")
    job.export_onnx()
    plain, fused = job.folder / "plain.onnx", job.folder / "fused.onnx"
    onnx.save(onnx.load(job.onnx_file), plain)  # with its weights inside
    quant_pre_process(plain, plain, skip_symbolic_shape=True)
    optimize_model(str(job.onnx_file), "bert").save_model_to_file(str(fused))
    floats = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    for source in (plain, fused):
        for per_channel in (False, True):
            name = f"onnxruntime {source.stem}{', per channel' * per_channel}"
            file = job.folder / f"{name}.onnx"
            quantize_dynamic(source, file, per_channel=per_channel, extra_options=floats)
            yield name, onnx_session(job, file), file


@torch.no_grad()
def compare(workload: str, threads: int, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        job = Job(*workloads.build(workload), threads, Path(folder))
        expected, runs, rows = job.model(*job.inputs).numpy(), {}, {}
        for name, run, file in (*with_stepwell(job), *with_onnxruntime(job)):
            error = np.linalg.norm(run() - expected) / np.linalg.norm(expected)
            runs[name], rows[name] = run, f"{error:10.1e}{file.stat().st_size / 1e6:10.1f}"
        os.sync()
        times: dict[str, list[float]] = {name: [] for name in runs}
        for turn in range(rounds):
            for name in list(runs)[:: -1 if turn % 2 else 1]:
                time.sleep(PAUSE_SECONDS)
                times[name].append(burst(runs[name]))
    latency = {name: statistics.median(seconds) for name, seconds in times.items()}
    best = min(seconds for name, seconds in latency.items() if name.startswith("onnxruntime"))
    print(f"\n{workload:<36}latency ms  best peer / this     error   file MB")
    for name, seconds in latency.items():
        print(f"  {name:<34}{seconds * 1e3:10.4g}{best / seconds:18.2f}{rows[name]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["minilm-s128", "bert-base-s128"])
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    if set(options.workloads) - set(workloads.ALL) or min(options.threads, options.rounds) < 1:
        parser.error(f"give 1 or more threads and rounds, and some of {', '.join(workloads.ALL)}")
    print(f"{host().cpu}, {options.threads} thread(s)", flush=True)
    for workload in options.workloads:
        in_a_fresh_process(compare, workload, options.threads, options.rounds)


if __name__ == "__main__":
    main()
