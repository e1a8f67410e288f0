"""Runs the workloads on Stepwell and its peers. docs/performance.md explains the method."""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

from engines import ENGINES
from measure import Measurement, measure
from workloads import BUILDERS

from stepwell.lowering.target import host
from stepwell.runtime.pool import usable_cores

HEADINGS = ("engine", "latency ms", "best peer / this", "FMA peak", "compile s", "peak MB", "error")


def report(workload: str, measured: Measurement) -> None:
    print(f"\n{workload}")
    timed = {name: result for name, result in measured.results.items() if not result.failure}
    if "stepwell" in timed:
        work, peak = measured.flops / 1e9, measured.peak_flops / 1e9
        print(f"  {work:.3g} GFLOP; the FMA peak is {peak:.0f} GFLOP/s")
        _print_row(*HEADINGS)
        best = min((r.latency for name, r in timed.items() if name != "stepwell"), default=None)
        for name, result in timed.items():
            _print_row(
                name,
                f"{result.latency * 1e3:.4g}",
                f"{best / result.latency:.2f}" if best else "-",
                f"{measured.flops / result.latency / measured.peak_flops:.0%}",
                "-" if name == "eager" else f"{result.compile_seconds:.1f}",
                "-" if result.peak_bytes is None else f"{result.peak_bytes / 1e6:.0f}",
                f"{result.error:.0e}",
            )
    for name, result in measured.results.items():
        if result.failure:
            print(f"  {name:<14}{result.failure}")
    sys.stdout.flush()


def _print_row(engine: str, *cells: str) -> None:
    columns = (
        cell.rjust(len(heading) + 3) for cell, heading in zip(cells, HEADINGS[1:], strict=True)
    )
    print(f"  {engine:<14}{''.join(columns)}")


def main() -> int:
    peers = [name for name in ENGINES if name != "stepwell"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: all of {', '.join(BUILDERS)}")
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(BUILDERS):
        parser.error(f"no workload {', '.join(sorted(unknown))}; choose from {', '.join(BUILDERS)}")
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be 1 or more")

    print(f"{host().cpu}, {host().vector_bytes * 8}-bit vectors, {options.threads} thread(s)")
    wrong = False
    for workload in options.workloads or BUILDERS:
        # A fresh process for each workload, so that none inherits another's caches or memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            engines = ["stepwell", *options.peers]
            measured = process.submit(
                measure, workload, engines, options.threads, options.rounds
            ).result()
        report(workload, measured)
        wrong |= (measured.results["stepwell"].failure or "").startswith("WRONG")
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
