"""Runs the workloads on Stepwell and its peers. docs/performance.md explains the method."""

import argparse
import sys
from pathlib import Path
from statistics import geometric_mean

from engines import ENGINES
from measure import Measurement, in_a_fresh_process, measure
from plot import draw
from workloads import ALL, BUILDERS, SWEEP, WIDER

from stepwell.lowering.target.cpu import host
from stepwell.runtime.threads.quotas import usable_cores

HEADINGS = ("engine", "latency ms", "best peer / this", "FMA peak", "compile s", "peak MB", "error")


def report(workload: str, measured: Measurement) -> None:
    print(f"\n{workload}")
    timed = {name: result for name, result in measured.results.items() if not result.failure}
    if "stepwell" in timed:
        work, peak = measured.flops / 1e9, measured.peak_flops / 1e9
        print(f"  {work:.3g} GFLOP; the FMA peak is {peak:.0f} GFLOP/s")
        _print_row(*HEADINGS)
        for name, result in timed.items():
            _print_row(
                name,
                f"{result.latency * 1e3:.4g}",
                f"{lead:.2f}" if (lead := measured.lead(name)) else "-",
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
    usual = BUILDERS | WIDER
    parser.add_argument("workloads", nargs="*", help=f"default: all of {', '.join(usual)}")
    parser.add_argument("--sweep", action="store_true", help=f"run {', '.join(SWEEP)}")
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--threads", type=int, nargs="+", default=[usable_cores()])
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--plot", type=Path, help="an .svg or .png file for the ratios")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(ALL):
        parser.error(f"no workload {', '.join(sorted(unknown))}; choose from {', '.join(ALL)}")
    if min(*options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be 1 or more")
    if (plot := options.plot) and not (plot.suffix in (".svg", ".png") and plot.parent.is_dir()):
        parser.error("--plot must be an .svg or .png file in a folder that exists")

    chosen = [*options.workloads, *(SWEEP if options.sweep else ())] or usual
    engines, wrong = ["stepwell", *options.peers], False
    leads: dict[int, dict[str, float]] = {}
    for threads in options.threads:
        print(f"\n{host().cpu}, {host().vector_bytes * 8}-bit vectors, {threads} thread(s)")
        for workload in chosen:
            measured = in_a_fresh_process(measure, workload, engines, threads, options.rounds)
            report(workload, measured)
            wrong |= (measured.results["stepwell"].failure or "").startswith("WRONG")
            if lead := measured.lead("stepwell"):
                leads.setdefault(threads, {})[workload] = lead
        if len(some := leads.get(threads, {})) > 1:
            print(f"\nThe geometric mean of {len(some)} leads: {geometric_mean(some.values()):.2f}")
    if plot and leads:
        draw(leads, f"float32, {host().cpu}", plot)
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
