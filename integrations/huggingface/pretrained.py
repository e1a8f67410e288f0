"""A Hugging Face model, with examples that follow from its configuration."""

import inspect
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ...compiler.frontend.fx.locations import list_places
from ...compiler.frontend.recipes import Recipe
from ...errors import CompileError

# No two are equal, or export could take them for one size.
_BATCH, _LENGTH, _DECODER_LENGTH = 2, 7, 5
_SAMPLES, _PICTURE = 16_000, 224
_CHAT_FILES = ["tokenizer_config.json", "chat_template.jinja", "chat_template.json"]


def from_pretrained(name: str, needs_examples: bool) -> Recipe:
    model = _loaded(name)
    if not needs_examples:
        return Recipe(model)
    inputs = _inputs_of(model)
    examples = {key: example for key, (example, _) in inputs.items()}
    return Recipe(model, (), examples, {key: axes for key, (_, axes) in inputs.items()})


def causal_model(name: str) -> Any:
    """A model that predicts the next token from text alone."""
    kind = "a Hugging Face causal language model"
    with _loading(name, kind) as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.is_encoder_decoder:  # transformers would load its decoder, and drop the rest
        raise CompileError(
            f"Cannot generate with {name}: it is an encoder-decoder model ({config.model_type}), "
            "whose text follows from what its encoder reads.\n"
            "Choose a decoder-only model, or use this one's own generate with stepwell.accelerate."
        )
    with _loading(name, kind) as transformers:
        model, missing = _with_weights(transformers.AutoModelForCausalLM, name)
    if missing:
        raise CompileError(
            f"Cannot generate with {name}: it lacks weights that a {type(model).__name__} needs "
            f"({list_places(missing, 3)}).\n"
            "Choose a model that was saved as a causal language model."
        )
    return model


def context_length(config: Any) -> int | None:
    text, names = config.get_text_config(), ("max_position_embeddings", "max_seq_len")
    return next((n for name in names if (n := getattr(text, name, None)) and n > 0), None)


def tokenizer_of(name: str) -> tuple[Any, bool]:
    """The model's tokenizer, and whether it has a format for chats."""
    with _loading(name, "a tokenizer") as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        tokenizer.decode([0])  # it may warn of its own settings, once
        usual = transformers.PreTrainedTokenizerBase.apply_chat_template
        if tokenizer.chat_template or type(tokenizer).apply_chat_template is usual:
            return tokenizer, bool(tokenizer.chat_template)
        # A tokenizer that formats chats in code, as mistral-common's does, would do so for a base
        # model too. Only the files for the usual tokenizer tell them apart, if there are any.
        present = transformers.utils.hub.cached_files(
            name, _CHAT_FILES, _raise_exceptions_for_missing_entries=False
        )
        files = {Path(file).name: Path(file) for file in present or ()}
        settings = files.pop("tokenizer_config.json", None)
        if files or settings is None:
            return tokenizer, True
        return tokenizer, bool(json.loads(settings.read_bytes()).get("chat_template"))


def _loaded(name: str) -> Any:
    with _loading(name, "a Hugging Face model") as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        named = (getattr(transformers, kind, None) for kind in config.architectures or ())
        model, missing = _with_weights(next(filter(None, named), transformers.AutoModel), name)
    if missing:
        print(
            f"{name} lacks these weights, so they are random: {list_places(missing, 3)}",
            file=sys.stderr,
        )
    for module in model.modules():
        if hasattr(getattr(module, "config", None), "use_cache"):
            module.config.use_cache = False
    return model


@contextmanager
def _loading(name: str, kind: str) -> Iterator[Any]:
    """Gives transformers, made quiet. Code from a repository is never run."""
    try:
        import transformers
    except ImportError:
        raise CompileError(
            f"{name} is no model file, and a Hugging Face model needs transformers. "
            "Check the path, or run `pip install transformers`."
        ) from None
    try:
        with quiet():
            yield transformers
    except Exception as error:
        what = "is a folder" if Path(name).is_dir() else "is no folder"
        what = what if Path(name).exists() else "is no file or folder"
        why = [*str(error).strip().splitlines(), type(error).__name__][0]
        raise CompileError(f"{name} {what}, and cannot be loaded as {kind}: {why}") from error


@contextmanager
def quiet() -> Iterator[None]:
    """Holds back the advice and the progress bars of transformers."""
    from transformers import logging

    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


def _with_weights(kind: Any, name: str) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that the checkpoint lacks."""
    model, facts = kind.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
    )
    return model.eval(), sorted(facts["missing_keys"])


def _inputs_of(model: Any) -> dict[str, tuple[torch.Tensor, dict[int, str]]]:
    """Those that the model's tokenizer or processor gives, with their dynamic axes."""
    config, taken = model.config, inspect.signature(model.forward).parameters

    def tokens(length: int, name: str) -> tuple[torch.Tensor, dict[int, str]]:
        return torch.ones(_BATCH, length, dtype=torch.int64), {0: "batch", 1: name}

    inputs = {}
    if "input_ids" in taken:
        inputs |= {key: tokens(_LENGTH, "seq") for key in ("input_ids", "attention_mask")}
        if getattr(config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = tokens(_LENGTH, "seq")
    if "pixel_values" in taken:
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", _PICTURE)
        shape = (
            getattr(vision, "num_channels", 3),
            *((size, size) if isinstance(size, int) else size),
        )
        inputs["pixel_values"] = torch.zeros(_BATCH, *shape), {0: "batch"}
    if "input_values" in taken:
        inputs["input_values"] = torch.zeros(_BATCH, _SAMPLES), {0: "batch", 1: "samples"}
    if (
        "input_features" in taken
        and hasattr(config, "max_source_positions")
        and hasattr(config, "num_mel_bins")
    ):
        shape = config.num_mel_bins, 2 * config.max_source_positions
        inputs["input_features"] = torch.zeros(_BATCH, *shape), {0: "batch"}
    if not inputs:
        raise CompileError(
            f"Cannot tell what inputs a {type(model).__name__} takes. Give examples with --input."
        )
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens(_DECODER_LENGTH, "decoder_seq")
    return {key: inputs[key] for key in taken if key in inputs}
