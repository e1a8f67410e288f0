"""Published models, each with real inputs of several sizes."""

import wave
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from PIL import Image

# `make zoo` unpacks two packages here, for their sample files alone. The photographs are from
# scikit-learn (CC BY 2.0, by danielbuechele and vultilion), and the speech from pyannote.audio.
MEDIA = Path(__file__).parents[2] / ".venv" / "media"
SAMPLING_RATE = 16_000
SENTENCES = (
    "The well is dry in May, and by September the water has climbed past the fortieth step.",
    "I would not go there again.",
    "A stepwell is a well whose water is reached by descending flights of stairs.",
    "What a lovely place!",
)


@dataclass(frozen=True)
class Exhibit:
    model: torch.nn.Module
    calls: Sequence[dict[str, Any]]
    """The first is the example to compile with."""
    axes: dict[str, dict[int, str]]
    """The dynamic axes of each input that has any."""
    describe: Callable[[Any], str] = field(default=lambda output: "")
    """What the model makes of the first call."""


def _batches(tokenizer: Any, *questions: str, prefix: str = "") -> list[dict[str, Any]]:
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = [prefix + sentence for sentence in SENTENCES]
    return [
        dict(
            tokenizer(
                *([q] * len(batch) for q in questions), batch, padding=True, return_tensors="pt"
            )
        )
        for batch in (texts, texts[1:2], [" ".join(texts * 3), texts[0]])
    ]


def _labels(model: Any, output: Any) -> str:
    return ", ".join(model.config.id2label[int(n)] for n in output.logits.argmax(-1))


def _text(loader: Any, name: str, *questions: str) -> Exhibit:
    model, tokenizer = loader.from_pretrained(name), hf.AutoTokenizer.from_pretrained(name)
    calls = _batches(tokenizer, *questions)
    axes = {key: {0: "batch", 1: "seq"} for key in calls[0]}
    if loader is hf.AutoModelForCausalLM:
        calls = [call | {"use_cache": False} for call in calls]
        return Exhibit(
            model, calls, axes, lambda out: tokenizer.decode(out.logits[0, :9].argmax(-1))
        )
    if questions:
        return Exhibit(model, calls, axes, lambda out: SENTENCES[out.logits.argmax()])
    if loader is hf.AutoModelForSequenceClassification:
        return Exhibit(model, calls, axes, partial(_labels, model))
    return Exhibit(model, calls, axes)


def _generated(
    model: Any,
    tokenizer: Any,
    calls: list[dict[str, Any]],
    axes: dict[str, dict[int, str]],
    **options: Any,
) -> Exhibit:
    """Encoder and decoder in one graph. The decoder is fed what the model generates in PyTorch."""
    calls = [
        call
        | {
            "decoder_input_ids": model.generate(**call, max_new_tokens=24, **options),
            "use_cache": False,
        }
        for call in calls
    ]
    return Exhibit(
        model,
        calls,
        axes | {"decoder_input_ids": {0: "batch", 1: "target"}},
        lambda out: tokenizer.decode(out.logits[0].argmax(-1), skip_special_tokens=True),
    )


def _t5(name: str) -> Exhibit:
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    calls = _batches(tokenizer, prefix="translate English to German: ")
    axes = {key: {0: "batch", 1: "seq"} for key in calls[0]}
    return _generated(hf.AutoModelForSeq2SeqLM.from_pretrained(name), tokenizer, calls, axes)


def _image(loader: Any, name: str, any_size: bool) -> Exhibit:
    model, processor = loader.from_pretrained(name), hf.AutoImageProcessor.from_pretrained(name)
    photographs = [
        Image.open(MEDIA / f"sklearn/datasets/images/{x}.jpg") for x in ("china", "flower")
    ]
    pixels = processor(photographs, return_tensors="pt").pixel_values
    batches = [pixels, pixels[1:], *[pixels[:1, :, 20:187, 3:]] * any_size]
    axes = {0: "batch", 2: "height", 3: "width"} if any_size else {0: "batch"}
    describe = partial(_labels, model) if loader is not hf.AutoModel else lambda output: ""
    return Exhibit(model, [{"pixel_values": x} for x in batches], {"pixel_values": axes}, describe)


def _speech(name: str) -> tuple[Any, list[dict[str, Any]]]:
    with wave.open(str(MEDIA / "pyannote/audio/sample/sample.wav")) as file:
        sound = np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(2**15)
    processor = hf.AutoProcessor.from_pretrained(name)
    clips = ([(10.5, 14.5), (22, 26)], [(14.5, 21.3)])  # in seconds
    cut = (
        [sound[int(a * SAMPLING_RATE) : int(z * SAMPLING_RATE)] for a, z in batch]
        for batch in clips
    )
    extract = partial(processor.feature_extractor, sampling_rate=SAMPLING_RATE, return_tensors="pt")
    return processor.tokenizer, [dict(extract(batch)) for batch in cut]


def _whisper(name: str) -> Exhibit:
    model, axes = (
        hf.AutoModelForSpeechSeq2Seq.from_pretrained(name),
        {"input_features": {0: "batch"}},
    )
    return _generated(model, *_speech(name), axes, language="en", force_unique_generate_call=True)


def _wav2vec2(name: str) -> Exhibit:
    tokenizer, calls = _speech(name)
    return Exhibit(
        hf.AutoModelForCTC.from_pretrained(name),
        calls,
        {"input_values": {0: "batch", 1: "samples"}},
        lambda out: tokenizer.decode(out.logits[0].argmax(-1)),
    )


_encoder = partial(_text, hf.AutoModel)
_classifier = partial(_text, hf.AutoModelForSequenceClassification)
EXHIBITS: dict[str, Callable[[str], Exhibit]] = {
    "sentence-transformers/all-MiniLM-L6-v2": _encoder,
    "sentence-transformers/all-mpnet-base-v2": _encoder,
    "cross-encoder/ms-marco-MiniLM-L6-v2": lambda name: _classifier(name, "What is a stepwell?"),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": _classifier,
    "FacebookAI/roberta-base": partial(_text, hf.AutoModelForMaskedLM),
    "distilbert/distilgpt2": partial(_text, hf.AutoModelForCausalLM),
    "google-t5/t5-small": _t5,
    "microsoft/resnet-50": partial(_image, hf.AutoModelForImageClassification, any_size=True),
    "google/vit-base-patch16-224": partial(
        _image, hf.AutoModelForImageClassification, any_size=False
    ),
    "facebook/dinov2-small": partial(_image, hf.AutoModel, any_size=False),
    "openai/whisper-tiny": _whisper,
    "facebook/wav2vec2-base-960h": _wav2vec2,
}
