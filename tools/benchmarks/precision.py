"""The speed of Stepwell's precisions, beside OpenVINO's default precision and its int8 by NNCF."""

import argparse
import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import openvino_peer
import torch
import workloads
from engines import Job, Run
from measure import burst, in_a_fresh_process, quartiles, take_turns
from openvino_peer import DEFAULT, INT8

import stepwell
from stepwell.lowering.target.cpu import host
from stepwell.runtime.threads.quotas import usable_cores

WORKLOADS = "minilm-s128", "bert-base-s128", "resnet50", "mobilenet-v2"
PEERS = {"f32": DEFAULT, "bf16": DEFAULT, "int8": INT8, "int4": INT8}
BURST_SECONDS = 0.2
# Calibration only sets scales, which have no bearing on the speed.
CALIBRATION_SAMPLES = 4


def with_stepwell(job: Job, precision: str, target: str | None) -> tuple[Run, int]:
    """The call, and the bytes of the saved function."""
    options = {"threads": job.threads, "precision": precision, "target": target, "cache": False}
    function = stepwell.compile(job.model, job.inputs, **options)
    function.save(file := job.folder / f"{precision}.stepwell")
    return partial(function, *job.arrays), file.stat().st_size


def with_openvino(job: Job, peers: set[str], target: str | None) -> Iterator[tuple[str, Run]]:
    """In int8, the layers that stay in float may be faster in float32 than in bf16, so both run."""

    def run_of(network: object, floats: str | None) -> Run:
        return partial(openvino_peer.compiled(network, job.threads, floats), *job.arrays)

    network, floats = openvino_peer.exported(job.model, job.inputs), "f32" if target else None
    if DEFAULT in peers:
        yield DEFAULT, run_of(network, floats)
    if INT8 in peers:
        shuffled = np.random.default_rng(0).permuted
        samples = [list(map(shuffled, job.arrays)) for _ in range(CALIBRATION_SAMPLES)]
        network = openvino_peer.quantised(network, samples)
        yield INT8, run_of(network, floats)
        if floats is None:
            yield f"{INT8} and f32", run_of(network, "f32")


@torch.no_grad()
def compare(workload: str, options: argparse.Namespace) -> None:
    runs, sizes = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        job = Job(*workloads.build(workload), options.threads, Path(folder))
        for precision in options.precisions:
            runs[precision], sizes[precision] = with_stepwell(job, precision, options.target)
    runs |= with_openvino(job, {PEERS[x] for x in options.precisions}, options.target)
    expected = job.model(*job.inputs).numpy()
    os.sync()
    timers = {name: partial(burst, run, BURST_SECONDS) for name, run in runs.items()}
    times = take_turns(timers, options.rounds)

    print(f"\n{workload:<25}{'ms':>8}{'error':>9}{'file MB':>9}  {'over the peer':<21}over f32")
    for name, seconds in times.items():
        error = np.linalg.norm(runs[name]() - expected) / np.linalg.norm(expected)
        row = f"  {name:<23}{1e3 * np.median(seconds):8.3f}{error:9.1e}"
        if name in sizes:
            peer = min((times[x] for x in times if x.startswith(PEERS[name])), key=np.median)
            row += f"{sizes[name] / 1e6:9.1f}  {quartiles(peer / seconds):<21}"
            if name != "f32" and "f32" in times:
                row += quartiles(times["f32"] / seconds)
        print(row.rstrip(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--precisions", nargs="+", choices=PEERS, default=["f32", "bf16", "int8"])
    parser.add_argument("--target", choices=openvino_peer.INSTRUCTIONS, help="for both engines")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    if set(options.workloads) - set(workloads.ALL) or options.threads < 1 or options.rounds < 3:
        parser.error(
            f"give 1 or more threads, 3 or more rounds, and some of {', '.join(workloads.ALL)}"
        )
    if options.target:
        openvino_peer.hold_to(options.target)
    print(
        f"{host().cpu}{f' as {options.target}' * bool(options.target)}, {options.threads} "
        "thread(s). Ratios are of speeds in a round: the median, and its quartiles.\n"
        f"The peer of f32 and bf16 is {DEFAULT}, and that of the others the fastest {INT8}.",
        flush=True,
    )
    for workload in options.workloads:
        in_a_fresh_process(compare, workload, options)


if __name__ == "__main__":
    main()
