"""The jobs as users of transformers and sentence-transformers write them.

With the precision "eager", the model is not accelerated.
"""

from typing import Any

import torch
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

import stepwell


def _accelerated(model: Any, precision: str) -> Any:
    torch.set_num_threads(THREADS)
    return model if precision == "eager" else stepwell.accelerate(model, precision, THREADS)


def _generating(model: Any, given: list[list[int]], count: int) -> Work:
    ids, lengths = torch.tensor(given), {"min_new_tokens": count, "max_new_tokens": count}
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, **lengths}
    return lambda: model.generate(ids, **options)[:, -count:].tolist()


def translate(precision: str) -> Work:
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(T5, dtype=torch.float32)
    return _generating(_accelerated(model, precision), prompts(T5, 1, T5_SOURCE), T5_NEW)


def complete(precision: str, sequences: int) -> Work:
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    given = prompts(SMOL, 8, SMOL_PROMPT)[:sequences]
    return _generating(_accelerated(model, precision), given, SMOL_NEW)


def encode(precision: str) -> Work:
    from sentence_transformers import SentenceTransformer

    model, texts = _accelerated(SentenceTransformer(MINILM), precision), paragraphs(1000)
    return lambda: model.encode(texts).tolist()


def transcribe(precision: str) -> Work:
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER, dtype=torch.float32)
    model, sound = _accelerated(model, precision), recording()
    extractor = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)

    def work() -> list[list[int]]:
        features = extractor(sound, sampling_rate=16_000, return_tensors="pt").input_features
        return model.generate(features, language="en", task="transcribe").tolist()

    return work
