"""Measures what dynamic sizes cost: MiniLM compiled once for all, over MiniLM compiled for each."""

import argparse

import torch
import workloads
from measure import ratio_quartiles

import stepwell
from stepwell.runtime.threads.quotas import usable_cores

SHAPES = (1, 16), (1, 37), (1, 128), (8, 32), (4, 128), (1, 512)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args()
    if options.threads < 1 or options.rounds < 2:
        parser.error("--threads must be 1 or more, and --rounds 2 or more")

    model, example = workloads.build("minilm-s128")
    axes = [tuple({0: "batch", 1: "seq"} for _ in example)]
    dynamic = stepwell.compile(
        model, example, dynamic_shapes=axes, threads=options.threads, cache=False
    )
    print("The median ratio, and its quartiles.")
    for batch, length in SHAPES:
        mask = torch.ones(batch, length, dtype=torch.int64)
        mask[:, -2:] = 0
        arrays = torch.randint(0, 30000, (batch, length)).numpy(), mask.numpy()
        static = stepwell.compile(model, arrays, threads=options.threads, cache=False)
        ratio = ratio_quartiles(lambda: dynamic(*arrays), lambda: static(*arrays), options.rounds)
        print(f"  {batch} x {length:<6}{ratio}", flush=True)


if __name__ == "__main__":
    main()
