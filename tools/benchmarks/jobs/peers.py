"""The same jobs on the other engines, each with its own loop."""

import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from inputs import (
    MINILM,
    SMOL,
    SMOL_NEW,
    SMOL_PROMPT,
    T5,
    T5_NEW,
    T5_SOURCE,
    THREADS,
    WHISPER,
    Work,
    paragraphs,
    prompts,
    recording,
)


def ctranslate2_model(name: str, kind: str, precision: str, library: str) -> Any:
    """`library` is that for products. On its own, CTranslate2 takes MKL only on Intel's CPUs."""
    os.environ["CT2_USE_MKL"] = str(int(library == "MKL"))
    import ctranslate2

    kinds = {"text": ctranslate2.Translator, "speech": ctranslate2.models.Whisper}
    load = kinds.get(kind, ctranslate2.Encoder)
    compute_type = {"f32": "float32", "int8": "int8"}[precision]
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(name).convert(folder, force=True)
        return load(folder, compute_type=compute_type, intra_threads=THREADS)


def translate(precision: str, library: str) -> Work:
    translator = ctranslate2_model(T5, "text", precision, library)
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    source = [tokenizer.convert_ids_to_tokens(x) for x in prompts(T5, 1, T5_SOURCE)]
    lengths = {"min_decoding_length": T5_NEW, "max_decoding_length": T5_NEW}

    def work() -> list[list[int]]:
        results = translator.translate_batch(source, beam_size=1, **lengths)
        return [tokenizer.convert_tokens_to_ids(x.hypotheses[0]) for x in results]

    return work


def transcribe(precision: str, library: str) -> Work:
    model, sound = ctranslate2_model(WHISPER, "speech", precision, library), recording()
    from ctranslate2 import StorageView

    extractor = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]

    def work() -> list[list[int]]:
        features = extractor(sound, sampling_rate=16_000, return_tensors="np").input_features
        view = StorageView.from_array(np.ascontiguousarray(features))
        return [x.sequences_ids[0] for x in model.generate(view, [prompt], beam_size=1)]

    return work


def encode(backend: str) -> Work:
    """OpenVINO would compute in bf16 where the CPU has that."""
    from sentence_transformers import SentenceTransformer

    if backend == "onnx":
        import onnxruntime

        (session := onnxruntime.SessionOptions()).intra_op_num_threads = THREADS
        options = {"session_options": session, "provider": "CPUExecutionProvider"}
    else:
        config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": THREADS}
        options = {"ov_config": config}
    with tempfile.TemporaryDirectory() as folder:
        SentenceTransformer(MINILM).save(folder)
        model = SentenceTransformer(folder, backend=backend, model_kwargs=options)
        if backend == "onnx":
            model = _optimised(model, folder, options)
    texts = paragraphs(1000)
    return lambda: model.encode(texts).tolist()


def _optimised(model: Any, folder: str, options: dict[str, Any]) -> Any:
    """With ONNX Runtime's fusions for transformers. O3 and O4 would lower the precision."""
    from sentence_transformers import SentenceTransformer, export_optimized_onnx_model

    export_optimized_onnx_model(model, "O2", folder)
    options = options | {"file_name": "onnx/model_O2.onnx"}
    return SentenceTransformer(folder, backend="onnx", model_kwargs=options)


def complete(sequences: int) -> Work:
    """llama.cpp's Q8_0, with the settings that are the fastest for this job."""
    sys.path.append(str(Path(__file__).parents[1]))
    import llama_peer

    llama_peer.require_native_build()
    given = prompts(SMOL, 8, SMOL_PROMPT)[:sequences]
    with tempfile.TemporaryDirectory() as folder:
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
        file = llama_peer.quantised(model, ["Q8_0"], Path(folder))["Q8_0"]
        candidates = [
            llama_peer.Batch(file, THREADS, given, SMOL_NEW, x) for x in llama_peer.SETTINGS
        ]

    def seconds(work: Work) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return min(candidates, key=lambda x: min(seconds(x) for _ in range(2)))
