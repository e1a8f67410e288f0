"""Whole jobs through `stepwell.accelerate`, beside the engines that people use for them."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from inputs import SMOL_NEW, THREADS
from plot import draw

from stepwell.lowering.target.cpu import host

_HERE = Path(__file__).parent
# The back ends of sentence-transformers need an older transformers.
_OTHER_PYTHON = _HERE.parents[2] / "build" / "encode-peers" / "bin" / "python"
# Long enough for each engine's workers to stop spinning.
_PAUSE_SECONDS = 0.25


def _beside_ctranslate2(job: str, precision: str) -> dict[str, list[Any]]:
    peers = {f"CTranslate2, {x}": ["peers", job, precision, x] for x in ("oneDNN", "MKL")}
    eager = {"transformers": ["ours", job, "eager"]} if precision == "f32" else {}
    return {"Stepwell": ["ours", job, precision], **peers, **eager}


def _padded(precision: str) -> dict[str, list[Any]]:
    def engine(name: str, size: int = 32, *more: str) -> list[Any]:
        return ["padded", f"with_{name}", precision, size, *more]

    return {
        "Stepwell": engine("stepwell"),
        "Stepwell, one by one": engine("stepwell", 1),
        "ONNX Runtime": engine("onnxruntime"),
        "ONNX Runtime, one by one": engine("onnxruntime", 1),
        "OpenVINO": engine("openvino"),
        **{f"CTranslate2, {x}": engine("ctranslate2", 32, x) for x in ("oneDNN", "MKL")},
    }


JOBS = {
    "flan-t5-f32": _beside_ctranslate2("translate", "f32"),
    "flan-t5-int8": _beside_ctranslate2("translate", "int8"),
    "smollm2-int8": {
        "Stepwell": ["ours", "complete", "int8", 8],
        "Stepwell, one sequence": ["ours", "complete", "int8", 1],
        "llama.cpp": ["peers", "complete", 8],
    },
    "minilm-encode": {
        "Stepwell": ["ours", "encode", "f32"],
        "ONNX Runtime": ["peers", "encode", "onnx"],
        "OpenVINO": ["peers", "encode", "openvino"],
        "PyTorch": ["ours", "encode", "eager"],
    },
    "padded-f32": _padded("f32"),
    "padded-int8": _padded("int8"),
    "whisper-f32": _beside_ctranslate2("transcribe", "f32"),
    "whisper-int8": _beside_ctranslate2("transcribe", "int8"),
}
TITLES = {
    "flan-t5-f32": "flan-t5-small",
    "flan-t5-int8": "flan-t5-small in int8",
    "smollm2-int8": "SmolLM2-135M in int8",
    "minilm-encode": "MiniLM's encode",
    "padded-f32": "MiniLM on unsorted batches",
    "padded-int8": "The same in int8",
    "whisper-f32": "Whisper-tiny",
    "whisper-int8": "Whisper-tiny in int8",
}


class Worker:
    def __init__(self, recipe: Sequence[Any], stack: ExitStack) -> None:
        python = _OTHER_PYTHON if recipe[:2] == ["peers", "encode"] else sys.executable
        self._log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        command = [python, _HERE / "worker.py", json.dumps(recipe)]
        self._process: Any = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        _, self.result = self.run()

    def run(self) -> tuple[float, Any]:
        print(file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            self._log.seek(0)
            raise SystemExit(self._log.read())
        return json.loads(line)


def measure(engines: Mapping[str, Sequence[Any]], rounds: int) -> dict[str, float]:
    """Prints a row for each engine, and returns Stepwell's lead over each peer."""
    times: dict[str, list[float]] = {name: [] for name in engines}
    with ExitStack() as stack:
        workers = {name: Worker(recipe, stack) for name, recipe in engines.items()}
        for turn in range(rounds):
            for name in list(workers)[:: -1 if turn % 2 else 1]:
                time.sleep(_PAUSE_SECONDS)
                times[name].append(workers[name].run()[0])
    ours, leads = workers["Stepwell"].result, {}
    for name, worker in workers.items():
        share = len(worker.result) / len(ours)  # of the sequences
        ratios = (x / share / y for x, y in zip(times[name], times["Stepwell"], strict=True))
        low, middle, high = statistics.quantiles(ratios)
        seconds = statistics.median(times[name])
        rate = f"{len(worker.result) * SMOL_NEW / seconds:.0f} tokens/s, " * (
            "complete" in engines[name]
        )
        lead = f"{middle:.2f} ({low:.2f} to {high:.2f})"
        print(
            f"  {name:<26}{1e3 * seconds:>7.0f} ms  {lead}  {rate}{_likeness(worker.result, ours)}"
        )
        if not name.startswith("Stepwell"):
            leads[name] = middle
    return leads


def _likeness(theirs: list[list[Any]], ours: list[list[Any]]) -> str:
    if isinstance(ours[0][0], float):
        return f"differs by {np.abs(np.subtract(theirs, ours)).max():.1g}"
    same = sum(
        x == y for a, b in zip(theirs, ours, strict=False) for x, y in zip(a, b, strict=False)
    )
    return f"{same} of {sum(map(len, theirs))} tokens are the same"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--plot", type=Path, help="an .svg or .png file for the leads")
    options = parser.parse_args()
    if options.rounds < 2 or not JOBS.keys() >= set(options.jobs):
        parser.error(f"give 2 or more rounds, and jobs from {', '.join(JOBS)}")
    print(f"{host().cpu}. The median time, and Stepwell's lead in a round with its quartiles.")
    least = {}
    for name in options.jobs or JOBS:
        print(name, flush=True)
        leads = measure(JOBS[name], options.rounds)
        peer = min(leads, key=leads.__getitem__)
        least[f"{TITLES[name]}, against {peer.partition(',')[0]}"] = leads[peer]
    if options.plot:
        draw({THREADS: least}, host().cpu, options.plot)


if __name__ == "__main__":
    main()
