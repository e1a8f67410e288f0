"""Times cold compilations: beside ONNX export and an ONNX Runtime session, and as models grow.

Each compilation has a process of its own. The clock starts when the libraries are imported and the
model is built, and stops at the first result, which is compared with eager PyTorch's.
"""

import argparse
import importlib
import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
import workloads
from architectures import DenseNet
from engines import Job, with_onnxruntime
from measure import TOLERANCE, in_a_fresh_process

import stepwell
from stepwell.runtime.threads.quotas import usable_cores

_IMPORTS = {
    "stepwell": ["torch._dynamo", "stepwell.compiler.driver"],
    "onnxruntime": ["torch._dynamo", "torch.onnx", "onnxscript", "onnxruntime"],
}


def _load(engine: str) -> None:
    for name in _IMPORTS[engine]:
        importlib.import_module(name)


@torch.no_grad()
def _checked(
    start: float, output: Any, model: Callable[..., Any], inputs: Any, engine: str = "stepwell"
) -> float:
    """A peer's wrong result is reported, and its time still counts."""
    seconds, expected = perf_counter() - start, model(*inputs).numpy()
    error = np.abs(np.asarray(output) - expected).max() / np.abs(expected).max()
    if not error <= TOLERANCE:
        print(f"  {engine} is wrong by {error:.0e}", flush=True)
        assert engine != "stepwell"
    return seconds


def workload(name: str, engine: str) -> float:
    _load(engine)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        job, start = Job(*workloads.build(name), usable_cores(), Path(folder)), perf_counter()
        if engine == "onnxruntime":
            job.export_onnx()
            output = with_onnxruntime(job)()
        else:
            os.environ["STEPWELL_CACHE_DIR"] = folder  # it is empty, and gets an entry
            output = stepwell.compile(job.model, job.inputs)(*job.arrays)
        return _checked(start, output, job.model, job.inputs, engine)


def decoder(layers: int) -> float:
    """The step of `stepwell.generate`, with the layers of SmolLM2-135M, which has 30."""
    from transformers import LlamaConfig, LlamaForCausalLM

    from stepwell.compiler.driver import Options
    from stepwell.integrations.generation.language_model import compiled_step

    _load("stepwell")
    widths = {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = LlamaConfig(num_hidden_layers=layers, tie_word_embeddings=True, **widths, **heads)
    model, start = LlamaForCausalLM(config).eval(), perf_counter()
    compiled_step(model, Options(cache=False))
    return perf_counter() - start


def ragged_cat(count: int) -> float:
    _load("stepwell")
    inputs = ([torch.randn(3 + n % 5, 8) for n in range(count)],)
    shapes, start = [[{0: f"n{n}"} for n in range(count)]], perf_counter()
    compiled = stepwell.compile(lambda xs: torch.cat(xs), inputs, None, shapes, cache=False)
    return _checked(start, compiled(*inputs), torch.cat, inputs)


def densenet(layers: int) -> float:
    _load("stepwell")
    model, inputs, start = DenseNet(layers).eval(), (torch.randn(1, 8, 16, 16),), perf_counter()
    return _checked(start, stepwell.compile(model, inputs, cache=False)(*inputs), model, inputs)


GROWING = {
    "decoder": (decoder, 3, 30),
    "cat": (ragged_cat, 40, 160),
    "densenet": (densenet, 12, 48),
}


def _medians(rounds: int, *calls: tuple[Any, ...]) -> list[float]:
    """The calls take turns."""
    times = [[in_a_fresh_process(*call) for call in calls] for _ in range(rounds)]
    return list(map(statistics.median, zip(*times, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=[*workloads.BUILDERS, *workloads.WIDER, *GROWING]
    )
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.names) - set(workloads.ALL) - set(GROWING):
        parser.error(f"no workload {', '.join(sorted(unknown))}")
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    for name in options.names:
        if name in GROWING:
            function, few, many = GROWING[name]
            small, large = _medians(options.rounds, (function, few), (function, many))
            line = f"{small:5.1f} s for {few}, {large:5.1f} s for {many}: {large / small:.2f}x"
        else:
            ours, theirs = _medians(options.rounds, *((workload, name, x) for x in _IMPORTS))
            line = f"{ours:5.1f} s, ONNX Runtime {theirs:5.1f} s: {ours / theirs:.2f}x"
        print(f"{name:<18}{line}", flush=True)


if __name__ == "__main__":
    main()
