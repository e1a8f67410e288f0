"""Measures what each graph rewrite buys: the latency without it, over the latency with it."""

import argparse

import torch
import workloads
from measure import ratio_quartiles
from torch import nn

import stepwell
from stepwell.compiler.driver import CompiledFunction
from stepwell.runtime.threads.quotas import usable_cores

REWRITES = (
    "remove-aliases",
    "form-linear",
    "fold-batch-norm",
    "fuse-gemm-permute",
    "merge-linears",
    "decompose-softmax",
)
WORKLOADS = (
    "mlp-b1",
    "mlp-b256",
    "minilm-s16",
    "minilm-s128",
    "distilgpt2-s64",
    "mobilenet-v2",
    "softmax",
)


def build(name: str) -> workloads.Workload:
    if name == "softmax":  # in the models it is either tiny, or inside the attention kernel
        return nn.Softmax(-1), (torch.randn(256, 1024),)
    return workloads.build(name)


def compare(workload: str, threads: int, rounds: int) -> None:
    model, inputs = build(workload)
    arrays = [tensor.numpy() for tensor in inputs]
    on = stepwell.compile(model, inputs, threads=threads, cache=False)
    fired = {remark.stage for remark in on.remarks if remark.applied}

    def kernels(function: CompiledFunction) -> int:
        return function.stages["plan-memory"].count(" = kernel.map")

    print(f"\n{workload}: {kernels(on)} kernels")
    # The first row compiles the same thing again, and so shows the noise.
    for disabled in ([], *([name] for name in REWRITES if name in fired)):
        off = stepwell.compile(model, inputs, threads=threads, disable=disabled, cache=False)
        ratio = ratio_quartiles(lambda: off(*arrays), lambda: on(*arrays), rounds)
        name = f"without {disabled[0] if disabled else 'nothing'}"
        print(f"  {name:<28}{ratio} {kernels(off):>5} kernels", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args()
    if unknown := set(options.workloads) - {*WORKLOADS, *workloads.BUILDERS}:
        parser.error(f"no workload {', '.join(sorted(unknown))}")
    if options.threads < 1 or options.rounds < 2:
        parser.error("--threads must be 1 or more, and --rounds 2 or more")
    print("The median ratio, and its quartiles.")
    for workload in options.workloads:
        compare(workload, options.threads, options.rounds)


if __name__ == "__main__":
    main()
