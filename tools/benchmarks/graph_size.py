"""Measures how the time and the memory of a compilation grow with the graph."""

import argparse
import time

import resident
import torch
from large_graphs import FORMS, example
from measure import in_a_fresh_process

import stepwell


def measure(form: str, nodes: int) -> str:
    stepwell.compile(FORMS[form](20), example(), cache=False)  # which loads the compiler
    model, x = FORMS[form](nodes).eval(), example()
    before, start = resident.reset_peak() or 0, time.perf_counter()
    compiled = stepwell.compile(model, x, cache=False)
    seconds, growth = time.perf_counter() - start, resident.peak() - before
    with torch.no_grad():
        expected = model(x)
    error = float((compiled(x) - expected).abs().max() / expected.abs().max())
    ops, stages = compiled.stages["import"].count(" = "), compiled._record.stages
    slowest = max(list(stages.values())[1:], key=lambda stage: stage.seconds)
    cells = [
        *(form, f"{ops:,}", f"{seconds:.0f}"),
        *(f"{1e3 * seconds / ops:.1f}", f"{growth / 1e3 / ops:.0f}"),
        f"{stages['import'].seconds / seconds:.0%}",
        f"{slowest.name} {slowest.seconds / seconds:.0%}",
        f"{error:.0e}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("forms", nargs="*", default=FORMS)
    parser.add_argument("--nodes", type=int, nargs="+", default=[1000, 10_000])
    options = parser.parse_args()
    print("| Form | Nodes | Seconds | ms a node | kB a node | Export | Slowest stage | Error |")
    print("|---" * 8 + "|")
    for form in options.forms:
        for nodes in options.nodes:
            print(in_a_fresh_process(measure, form, nodes), flush=True)


if __name__ == "__main__":
    main()
