"""MiniLM's mean embeddings of real paragraphs, in batches that are padded and not sorted."""

import os
import random
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers
from inputs import MINILM, THREADS, Work

PARAGRAPHS, FEWEST_WORDS, MOST_TOKENS = 128, 12, 256
_NAMES = "input_ids", "attention_mask"


class Embedder(torch.nn.Module):
    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(MINILM, **options)
        self.eval()

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        weights = attention_mask[..., None].float()
        return (self.model(input_ids, attention_mask)[0] * weights).sum(1) / weights.sum(1)


def batches(size: int) -> list[tuple[np.ndarray, ...]]:
    found = (part.split() for topic in topics.values() for part in topic.split("\n\n"))
    prose = dict.fromkeys(" ".join(words) for words in found if len(words) >= FEWEST_WORDS)
    texts = random.Random(0).sample(list(prose), PARAGRAPHS)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    options = {"padding": True, "truncation": True, "max_length": MOST_TOKENS}
    encoded = (tokenizer(texts[n : n + size], **options) for n in range(0, PARAGRAPHS, size))
    return [tuple(np.array(x[name]) for name in _NAMES) for x in encoded]


def _work(embed: Callable[..., Any], size: int) -> Work:
    given = batches(size)
    return lambda: np.concatenate([np.array(embed(*batch)) for batch in given]).tolist()


def with_stepwell(precision: str, size: int) -> Work:
    import stepwell

    axes = [{0: "batch", 1: "seq"}] * 2
    options = {"dynamic_shapes": axes, "precision": precision, "threads": THREADS}
    return _work(stepwell.compile(Embedder(), batches(4)[0], **options), size)


def _exported(folder: str) -> Path:
    """With attention spelled out, which is the form that both peers fuse."""
    file, axes = Path(folder, "model.onnx"), [{0: "batch", 1: "seq"}] * 2
    example = tuple(map(torch.from_numpy, batches(4)[0]))
    model = Embedder(attn_implementation="eager")
    torch.onnx.export(model, example, file, dynamic_shapes=axes, external_data=False)
    return file


def with_onnxruntime(precision: str, size: int) -> Work:
    import onnx
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    onnxruntime.disable_telemetry_events()
    (options := onnxruntime.SessionOptions()).intra_op_num_threads = THREADS
    with tempfile.TemporaryDirectory() as folder:
        file = _exported(folder)
        optimize_model(str(file), "bert").save_model_to_file(str(file))
        if precision == "int8":
            floats = {"DefaultTensorType": onnx.TensorProto.FLOAT}
            quantize_dynamic(file, file, extra_options=floats)
        session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    return _work(lambda *x: session.run(None, dict(zip(_NAMES, x, strict=True)))[0], size)


def with_openvino(precision: str, size: int) -> Work:
    # The converter and NNCF would report their use over the network.
    sys.modules.setdefault("openvino.tools.ovc", None)
    os.environ["NNCF_CI"] = "1"
    import openvino

    with tempfile.TemporaryDirectory() as folder:
        model = (core := openvino.Core()).read_model(_exported(folder))
    if precision == "int8":
        import nncf

        samples = nncf.Dataset(batches(1)[:32])
        model = nncf.quantize(model, samples, model_type=nncf.ModelType.TRANSFORMER)
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": THREADS}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return _work(lambda *x: request.infer(x, share_inputs=True)[0], size)


def with_ctranslate2(precision: str, size: int, library: str) -> Work:
    from peers import ctranslate2_model

    encoder = ctranslate2_model(MINILM, "encoder", precision, library)

    def embed(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        tokens = [row[:count].tolist() for row, count in zip(ids, mask.sum(1), strict=True)]
        states, weights = np.array(encoder.forward_batch(tokens).last_hidden_state), mask[:, None]
        return (weights.astype(np.float32) @ states)[:, 0] / weights.sum(2)

    return _work(embed, size)
