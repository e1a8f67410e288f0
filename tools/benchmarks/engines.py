"""Stepwell and its peers, each set up the way its own documentation recommends for latency."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import openvino_peer
import torch

import stepwell

Run = Callable[[], Any]


@dataclass
class Job:
    model: torch.nn.Module
    inputs: tuple[torch.Tensor, ...]
    threads: int
    folder: Path

    @cached_property
    def arrays(self) -> list[np.ndarray]:
        return [tensor.numpy() for tensor in self.inputs]

    @property
    def onnx_file(self) -> Path:
        return self.folder / "model.onnx"

    def export_onnx(self) -> float:
        """Returns the seconds that it took, which count for each engine that reads the file."""
        start = perf_counter()
        torch.onnx.export(self.model, self.inputs, self.onnx_file, dynamo=True, verbose=False)
        return perf_counter() - start


def with_stepwell(job: Job) -> Run:
    function = stepwell.compile(job.model, job.inputs, threads=job.threads, cache=False)
    return lambda: function(*job.arrays)


def with_eager(job: Job) -> Run:
    return lambda: job.model(*job.inputs)


def with_inductor(job: Job) -> Run:
    function = torch.compile(job.model, options={"freezing": True}, dynamic=False)
    return lambda: function(*job.inputs)


def with_onnxruntime(job: Job) -> Run:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = job.threads, 1
    session = onnxruntime.InferenceSession(job.onnx_file, options, ["CPUExecutionProvider"])
    feed = {input.name: x for input, x in zip(session.get_inputs(), job.arrays, strict=True)}
    return lambda: session.run(None, feed)[0]


def with_openvino(job: Job) -> Run:
    function = openvino_peer.compiled(job.onnx_file, job.threads, "f32")
    return lambda: function(*job.arrays)


ENGINES: dict[str, Callable[[Job], Run]] = {
    "stepwell": with_stepwell,
    "eager": with_eager,
    "torch.compile": with_inductor,
    "onnxruntime": with_onnxruntime,
    "openvino": with_openvino,
}
READ_ONNX = ("onnxruntime", "openvino")
