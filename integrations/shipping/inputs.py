"""The inputs of a published model, as its tokenizer and its processors give them.

Each makes two calls' worth, of different sizes. The axes in which those differ are dynamic.
A model that comes without them gets inputs that follow from its configuration.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from ...compiler.frontend.capture.examples import resized
from ...errors import CompileError
from ..huggingface.pretrained import file_of, loading, quiet
from .tokenizer import TEXTS, Tokenization

Inputs: TypeAlias = dict[str, torch.Tensor]
Axes: TypeAlias = dict[str, dict[int, str]]

# For each call. No two sizes of the first are equal, or export could take them for one.
_BATCHES, _LENGTHS, _DECODER_LENGTHS = (2, 1), (7, 9), (5, 3)
_SAMPLES, _PICTURES = (16_000, 24_000), ((240, 320), (300, 200))
_PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"
_SOUND = "input_values", "input_features"


def processed_inputs(
    name: str, model: Any, tokenization: Tokenization | None
) -> tuple[list[Inputs], Axes]:
    """The inputs for two calls, and their dynamic axes."""
    taken, calls, axes = inspect.signature(model.forward).parameters, [Inputs(), Inputs()], Axes()
    has_processor = any(file_of(name, file) for file in _PROCESSOR_FILES)

    def add(pair: Sequence[Mapping[str, Any]], *names: str) -> None:
        for key, first in pair[0].items():
            if torch.is_tensor(first) and (key in taken or key == "token_type_ids"):
                calls[0][key], calls[1][key] = first, pair[1][key]
                axes[key] = _axes_that_differ(first, pair[1][key], names)

    if "input_ids" in taken:
        add(_texts(model, tokenization), "seq")
    if "pixel_values" in taken:
        add(_pictures(name if has_processor else None, model.config), "height", "width")
    if any(key in taken for key in _SOUND):
        add(_sounds(name if has_processor else None, model.config), "samples")
    if not calls[0]:
        raise CompileError(
            f"Cannot tell what inputs a {type(model).__name__} takes. Give examples with --input."
        )
    # A classifier on an encoder-decoder makes the decoder's tokens itself.
    is_head = not model.can_generate() and model.base_model is not model
    if model.config.is_encoder_decoder and "decoder_input_ids" in taken:
        if not (is_head and _runs(model, calls[0])):
            sizes = zip(map(_batch_of, calls), _DECODER_LENGTHS, strict=True)
            add(
                [{"decoder_input_ids": torch.ones(x, dtype=torch.int64)} for x in sizes],
                "decoder_seq",
            )
    _part_pictures_from_texts(model, calls, axes)
    order = [*(key for key in taken if key in axes), *(key for key in axes if key not in taken)]
    return [{key: call[key] for key in order} for call in calls], axes


def _axes_that_differ(first: Any, second: Any, names: Sequence[str]) -> dict[int, str]:
    differing = [n for n in range(1, first.ndim) if first.shape[n] != second.shape[n]]
    return {0: "batch", **dict(zip(differing, names, strict=False))}


def _batch_of(inputs: Inputs) -> int:
    return len(next(iter(inputs.values())))


def _runs(model: Any, inputs: Inputs) -> bool:
    try:
        with torch.no_grad(), quiet():
            model(**inputs)
    except Exception:
        return False
    return True


def _part_pictures_from_texts(model: Any, calls: Sequence[Inputs], axes: Axes) -> None:
    """Give the pictures a batch size of their own, if the model takes any number per text.

    A model that compares every text with every picture does.
    """
    pictures = [key for key in axes if key.startswith("pixel")]
    if pictures and "input_ids" in axes:
        first, count = calls[0], _batch_of(calls[0]) + 1
        more = {key: resized(first[key], [count, *first[key].shape[1:]]) for key in pictures}
        if _runs(model, first | more):
            first.update(more)
            for key in pictures:
                axes[key][0] = "pictures"


def _texts(model: Any, tokenization: Tokenization | None) -> list[Inputs]:
    if tokenization is not None:
        return [tokenization.batch(TEXTS), tokenization.as_served(TEXTS[1:])]
    names = ["input_ids", "attention_mask"]
    names += ["token_type_ids"] * (getattr(model.config, "type_vocab_size", 0) > 1)
    sizes = zip(_BATCHES, _LENGTHS, strict=True)
    return [{name: torch.ones(x, dtype=torch.int64) for name in names} for x in sizes]


def _pictures(name: str | None, config: Any) -> list[Inputs]:
    vision, random = getattr(config, "vision_config", config), np.random.default_rng(0)
    channels = getattr(vision, "num_channels", 3)
    if name is None:
        size = getattr(vision, "image_size", 224)
        shape = channels, *((size, size) if isinstance(size, int) else size)
        return [{"pixel_values": _noise(random, batch, *shape)} for batch in _BATCHES]
    with loading(name, "an image processor") as transformers:
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        return [
            processor([_picture(random, size, channels) for _ in range(batch)], return_tensors="pt")
            for batch, size in zip(_BATCHES, _PICTURES, strict=True)
        ]


def _picture(random: np.random.Generator, size: tuple[int, int], channels: int) -> Any:
    """A random test image, with smooth patches of colour."""
    from PIL import Image  # image processors need it too

    patches = Image.fromarray(random.integers(0, 256, (6, 8, 3), np.uint8))
    return patches.resize((size[1], size[0])).convert("L" if channels == 1 else "RGB")


def _sounds(name: str | None, config: Any) -> list[Inputs]:
    random, sizes = np.random.default_rng(0), list(zip(_BATCHES, _SAMPLES, strict=True))
    if name is None and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        shape = config.num_mel_bins, 2 * config.max_source_positions
        return [{"input_features": _noise(random, batch, *shape)} for batch in _BATCHES]
    if name is None:
        return [{"input_values": _noise(random, *size)} for size in sizes]
    with loading(name, "a feature extractor") as transformers:
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
        options = {"sampling_rate": extractor.sampling_rate, "return_tensors": "pt"}
        return [extractor(list(0.1 * _noise(random, *x).numpy()), **options) for x in sizes]


def _noise(random: np.random.Generator, *shape: int) -> torch.Tensor:
    return torch.from_numpy(random.standard_normal(shape, np.float32))
