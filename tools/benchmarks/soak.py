"""Measures what a long-lived server would notice: growth, idle workers, and too many threads."""

import argparse
import gc
import os
import time
from collections.abc import Callable

import resident
import torch
import workloads
from measure import in_a_fresh_process, ratio_quartiles

import stepwell
from stepwell.runtime.function import Function
from stepwell.runtime.threads.quotas import usable_cores

READINGS = 5


def growth(work: Callable[[], object], rounds: int) -> str:
    """The first reading comes after as many rounds as lie between the others."""
    readings = []
    for _ in range(READINGS + 1):
        for _ in range(rounds // READINGS):
            work()
        readings.append(((resident.reset_peak() or 0) / 1e6, len(os.listdir("/proc/self/task"))))
    megabytes, threads = zip(*readings, strict=True)
    return f"{' '.join(f'{x:.1f}' for x in megabytes)} MB, {' '.join(map(str, threads))} threads"


def _small_model() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(96, 256), torch.nn.GELU())


def calls(rounds: int) -> str:
    """With many sizes, some of which go to the workers."""
    x, sizes = torch.randn(64, 96), iter(torch.randint(1, 65, (2 * rounds,)).byte().numpy())
    compiled = stepwell.compile(_small_model(), x, dynamic_shapes=[{0: "rows"}], cache=False)
    return growth(lambda: compiled(x[: next(sizes)]), rounds)


def compilations(rounds: int) -> str:
    x = torch.randn(64, 96)
    stepwell.compile(_small_model(), x, cache=False)
    gc.freeze()
    return growth(lambda: stepwell.compile(_small_model(), x, cache=False)(x), rounds)


def idle_seconds() -> str:
    x = torch.randn(512, 96)
    compiled = stepwell.compile(_small_model(), x, threads=2 * usable_cores(), cache=False)
    time.sleep(1)  # until PyTorch's workers rest
    compiled(x)
    start = time.process_time()
    time.sleep(5)
    return f"{1e3 * (time.process_time() - start):.1f} ms of CPU in the 5 s after a call"


def crowding(workload: str, cores: int) -> str:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    model, inputs = workloads.build(workload)
    arrays = [tensor.numpy() for tensor in inputs]
    compiled = stepwell.compile(model, inputs, cache=False)
    fitting, twice = (Function(compiled._program, n) for n in (cores, 2 * cores))
    return ratio_quartiles(lambda: twice(*arrays), lambda: fitting(*arrays), 20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["calls", "compilations", "idle", "crowding"]
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    only = parser.parse_args().only
    if "calls" in only:
        print("1,000,000 calls:", in_a_fresh_process(calls, 1_000_000), flush=True)
    if "compilations" in only:
        print("500 compilations:", in_a_fresh_process(compilations, 500), flush=True)
    if "idle" in only:
        print("Idle:", in_a_fresh_process(idle_seconds), flush=True)
    for workload in ("mlp-b1", "minilm-s16", "minilm-s128", "resnet18") * ("crowding" in only):
        for cores in sorted({1, usable_cores()}):
            ratio = in_a_fresh_process(crowding, workload, cores)
            print(f"{workload}, {2 * cores} threads over {cores} on {cores} core(s): {ratio}")


if __name__ == "__main__":
    main()
