"""Measures how latency falls with threads and grows with pixels, and compile time with layers."""

import argparse
import math
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import workloads
from editing import EditSchedules
from engines import Job, Run, with_stepwell
from measure import in_a_fresh_process, ratio_quartiles

import stepwell
from stepwell.passes import Schedule, kernel
from stepwell.runtime.threads.quotas import usable_cores

MANY = 32


def speed_up(workload: str, threads: int, rounds: int) -> str:
    model, inputs = workloads.build(workload)
    arrays = [tensor.numpy() for tensor in inputs]
    one, many = (stepwell.compile(model, inputs, threads=n, cache=False) for n in (1, threads))
    return ratio_quartiles(lambda: one(*arrays), lambda: many(*arrays), rounds)


def bound(workload: str, threads: int) -> str:
    """The speed-up if each kernel's tasks were equal and went to the threads in rounds."""
    model, inputs = workloads.build(workload)
    one, many = (
        stepwell.compile(model, inputs, threads=n, cache=False).profile(*inputs)
        for n in (1, threads)
    )
    shares = (math.ceil(k.tasks / threads) / k.tasks for k in many.kernels)
    shared = sum(k.seconds * share for k, share in zip(one.kernels, shares, strict=True))
    return f"{one.seconds / shared:.1f}"


def split_finer(factor: int, schedule: Schedule, op: kernel.TensorOp) -> Schedule:
    if isinstance(op.parent_op(), kernel.BandsOp) or not hasattr(schedule, "tasks_per_thread"):
        return schedule
    return replace(schedule, tasks_per_thread=schedule.tasks_per_thread * factor)


def cost_of_splitting(workload: str, threads: int, rounds: int) -> str:
    """The latency on two threads with the tasks of `threads`, over that with their own."""
    model, inputs = workloads.build(workload)
    arrays = [tensor.numpy() for tensor in inputs]
    fine, usual = (
        stepwell.compile(model, inputs, threads=2, cache=False, passes=passes)
        for passes in ([EditSchedules(partial(split_finer, threads - 1))], [])
    )
    return ratio_quartiles(lambda: fine(*arrays), lambda: usual(*arrays), rounds)


def slow_down(larger: str, threads: int, rounds: int) -> str:
    def prepare(workload: str) -> Run:
        model, inputs = workloads.build(workload)
        return with_stepwell(Job(model, inputs, threads, Path()))

    return ratio_quartiles(prepare(larger), prepare(larger.removesuffix("-x10")), rounds)


def compile_seconds(workload: str) -> float:
    # Loading the compiler would flatter the ratio.
    stepwell.compile(*workloads.build("mlp-b1"), cache=False)
    model, inputs = workloads.build(workload)
    start = time.perf_counter()
    stepwell.compile(model, inputs, cache=False)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=workloads.BUILDERS)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(workloads.ALL):
        parser.error(f"no workload {', '.join(sorted(unknown))}")
    if options.threads < 1 or options.rounds < 2:
        parser.error("--threads must be 1 or more, and --rounds 2 or more")

    print(f"Latency on 1 thread over that on {options.threads}: the median, and its quartiles.")
    for workload in options.workloads:
        ratio = in_a_fresh_process(speed_up, workload, options.threads, options.rounds)
        print(f"  {workload:<20}{ratio}", flush=True)
    print(f"The bound on the speed-up with {MANY} threads, and the cost of their smaller tasks.")
    for workload in options.workloads:
        most = in_a_fresh_process(bound, workload, MANY)
        cost = in_a_fresh_process(cost_of_splitting, workload, MANY, options.rounds)
        print(f"  {workload:<20}{most:>4}  {cost}", flush=True)
    print("Latency with ten times the pixels over the usual.")
    for workload in workloads.PIXELS:
        ratio = in_a_fresh_process(slow_down, workload, options.threads, options.rounds)
        print(f"  {workload:<20}{ratio}", flush=True)
    print("Compile time in seconds.")
    for workload in workloads.DEPTHS:
        print(f"  {workload:<20}{in_a_fresh_process(compile_seconds, workload):.1f}", flush=True)


if __name__ == "__main__":
    main()
