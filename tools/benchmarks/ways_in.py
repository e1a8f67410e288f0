"""Compares the other ways to run a model with the function that `stepwell.compile` returns."""

import argparse
import tempfile
from pathlib import Path

import torch
import workloads
from measure import ratio_quartiles

import stepwell
from stepwell.runtime.threads.quotas import usable_cores


@torch.no_grad()
def compare(workload: str, threads: int, rounds: int, file: Path) -> None:
    model, inputs = workloads.build(workload)
    compiled = stepwell.compile(model, inputs, threads=threads, cache=False)
    compiled.save(file)
    options = {"threads": threads, "cache": False}
    ways = {
        "loaded": stepwell.load(file, threads),
        "torch.compile, freezing": torch.compile(
            model, backend="stepwell", options=options | {"freezing": True}
        ),
        "torch.compile": torch.compile(model, backend="stepwell", options=options),
        "eager": model,
    }
    expected = model(*inputs)
    for name, function in ways.items():
        torch.compiler.reset()  # Dynamo would take the two backends for one
        tolerance = 1e-4 * float(expected.abs().max())
        torch.testing.assert_close(function(*inputs), expected, rtol=0, atol=tolerance)
        ratio = ratio_quartiles(lambda: function(*inputs), lambda: compiled(*inputs), rounds)
        print(f"{workload:<16}{name:<26}{ratio}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["minilm-s16", "minilm-s128", "resnet18"])
    parser.add_argument("--threads", type=int, default=usable_cores())
    options = parser.parse_args()
    if set(options.workloads) - set(workloads.ALL) or options.threads < 1:
        parser.error(f"give 1 or more threads, and some of {', '.join(workloads.ALL)}")
    torch.set_num_threads(options.threads)
    print("The median ratio of the times, and its quartiles.")
    with tempfile.TemporaryDirectory() as folder:
        for workload in options.workloads:
            compare(workload, options.threads, 20, Path(folder) / "model.stepwell")


if __name__ == "__main__":
    main()
