"""OpenVINO as a peer: in the precision that it chooses, or in int8 by NNCF."""

import copy
import io
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch

DEFAULT, INT8 = "OpenVINO default", "OpenVINO int8"
# oneDNN's name for the instructions of each of Stepwell's targets.
INSTRUCTIONS = {"x86-64-v2": "SSE41", "x86-64-v3": "AVX2", "x86-64-v4": "AVX512_CORE"}


def core() -> Any:
    # Importing the converter, which is not needed here, reports usage over the network.
    sys.modules.setdefault("openvino.tools.ovc", None)
    import openvino

    return openvino.Core()


def hold_to(target: str) -> None:
    """Keeps the products and convolutions of later processes to the instructions of `target`.

    OpenVINO then has to be told to compute in float32. Its norms and reductions take no notice.
    """
    os.environ["ONEDNN_MAX_CPU_ISA"] = INSTRUCTIONS[target]


def exported(model: torch.nn.Module, inputs: tuple[torch.Tensor, ...], axes: Any = None) -> Any:
    """The model as OpenVINO reads it from ONNX. `axes` are the dynamic ones."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if hasattr(module, "set_attn_implementation"):
            module.set_attn_implementation("eager")  # the form that OpenVINO fuses
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.onnx")
        torch.onnx.export(
            model, inputs, file, dynamic_shapes=axes, external_data=False, verbose=False
        )
        return core().read_model(file)


def quantised(network: Any, samples: Sequence[Sequence[np.ndarray]]) -> Any:
    """The network in int8, calibrated on `samples`. A transformer gets NNCF's recipe for those."""
    os.environ["NNCF_CI"] = "1"  # or it would report usage over the network
    import nncf

    has_attention = any(op.get_type_name() == "Softmax" for op in network.get_ops())
    with redirect_stdout(io.StringIO()):  # its progress bars
        return nncf.quantize(
            network.clone(),
            nncf.Dataset(list(map(tuple, samples))),
            subset_size=len(samples),
            model_type=nncf.ModelType.TRANSFORMER if has_attention else None,
            target_device=nncf.TargetDevice.CPU,
        )


def compiled(network: Any, threads: int, floats: str | None = None) -> Callable[..., np.ndarray]:
    """A function from the input arrays to the first output.

    `floats` is the precision of all that is not quantised. The default is bf16 if the CPU has it.
    """
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        # Pinning would change the affinity of the thread that every engine is called from.
        "ENABLE_CPU_PINNING": False,
    }
    if floats is not None:
        settings["INFERENCE_PRECISION_HINT"] = floats
    request = core().compile_model(network, "CPU", settings).create_infer_request()
    return lambda *arrays: request.infer(arrays, share_inputs=True)[0]
